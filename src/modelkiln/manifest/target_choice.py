"""A target in a manifest."""

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from modelkiln.targets import CompilerName, Target


class TargetChoice(BaseModel):
    """A target as a manifest gives it: its name alone, or with the compiler to use."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target: str
    compiler: CompilerName | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"target": value} if isinstance(value, str) else value

    @field_validator("target")
    @classmethod
    def _known(cls, value: str) -> str:
        return str(Target.parse(value))
