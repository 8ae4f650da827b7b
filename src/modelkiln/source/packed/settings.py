"""Reads the quantization_config of config.json."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from modelkiln.errors import InputError

Settings = TypeVar("Settings", bound=BaseModel)


def validated(kind: type[Settings], config: Mapping[str, Any]) -> Settings:
    try:
        return kind.model_validate(config["quantization_config"])
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ("quantization_config", *first["loc"])))
        given = "missing" if first["type"] == "missing" else repr(first["input"])[:80]
        raise InputError(
            f"{place} is {given}, which cannot be read: {first['msg']}. Use the base model."
        ) from None
