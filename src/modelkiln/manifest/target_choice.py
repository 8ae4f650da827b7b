"""A target in a manifest."""

import re

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from modelkiln.targets import BUILDER_NAME, CompilerName, Target


class TargetChoice(BaseModel):
    """A target as a manifest gives it: its name alone, or with the compiler and the builder."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target: str
    compiler: CompilerName | None = None
    builder: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"target": value} if isinstance(value, str) else value

    @field_validator("target")
    @classmethod
    def _known(cls, value: str) -> str:
        return str(Target.parse(value))

    @field_validator("builder")
    @classmethod
    def _plain(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(BUILDER_NAME, value := value.strip().lower()):
            raise ValueError("give a name from KILN_BUILDERS: up to 30 letters, digits, - and _")
        return value
