"""What all of a store's records share. They keep the keys that only later releases know."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field

# No part of a path can be empty, hidden or "..", so nothing in an index leads out of a folder.
_PART = r"[A-Za-z0-9_][A-Za-z0-9._-]*"
Name = Annotated[str, Field(pattern=rf"^{_PART}$")]
Prefix = Annotated[str, Field(pattern=rf"^models/{_PART}/{_PART}/$")]


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


R = TypeVar("R", bound=Record)
