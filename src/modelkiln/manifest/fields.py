"""The kinds of value that manifests, devices and cases share."""

import re
from contextlib import suppress
from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

PLAIN_NAME = re.compile(r"(?!.*\.\.)[A-Za-z0-9_][A-Za-z0-9._-]{0,159}")


def plain_name(value: str) -> str:
    if not PLAIN_NAME.fullmatch(value):
        raise ValueError(
            f"{value[:100]!r} is not a plain name. Use up to 160 letters, digits, '_', '-' and "
            "single dots, starting with a letter, a digit or '_'"
        )
    return value


def not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is blank. Give some words")
    return text


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def byte_size(value: object) -> int:
    if not isinstance(value, str) or not value[-1:].isalpha():
        raise ValueError('needs a unit, as in "8GB" or "24GiB"')
    if re.match(r"\s*\d*\.?\d+\s*[A-Za-z]", value):  # pydantic would read "1,5GB" as one byte
        with suppress(ValueError):
            return int(TypeAdapter(ByteSize).validate_python(value))
    raise ValueError(f'{value[:100]!r} is not a size. Write it as "8GB" or "24GiB"')


Count = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(not_boolean)]
Size = Annotated[int, Field(gt=0), BeforeValidator(byte_size, json_schema_input_type=str)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        # A null schedule means no schedule, as in Airflow.
        absent = cls.model_fields.keys() - {"schedule"}
        return {key: item for key, item in value.items() if item is not None or key not in absent}
