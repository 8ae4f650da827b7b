"""Messages, tools and response formats in OpenAI's form, as a request and a case give them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator
from typing_extensions import Self

NAME_PATTERN = "[A-Za-z0-9_.:/-]{1,128}"
"""What a tool may be called."""
NoneIfEmpty = BeforeValidator(lambda value: None if value in ("", [], {}) else value)
_OF_NO_ARGUMENTS = {"type", "properties", "required", "title", "description", "$schema"}


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


def _as_image_url(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(_as_image_url)]


_Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
_Parts = Annotated[list[_Part] | None, Field(fail_fast=True), BeforeValidator(_as_parts)]


class Message(BaseModel):
    """The schema of a chat message. The message itself goes to the template as it came."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Parts = None
    tool_calls: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    reasoning_content: str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


def text_of(message: dict[str, Any]) -> str:
    """A message's text as one string, whether it came so or in parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def _checked_message(value: dict[str, Any]) -> dict[str, Any]:
    Message.model_validate(value)
    return value


Messages = Annotated[
    list[Annotated[dict[str, Any], AfterValidator(_checked_message)]],
    Field(min_length=1, max_length=4096, fail_fast=True),
]


class Function(BaseModel):
    name: str = Field(pattern=f"^{NAME_PATTERN}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def arguments_schema(self) -> dict[str, Any]:
        """The schema of a call's arguments, which are an object, and empty if none is described."""
        schema = {"type": "object"} | (self.parameters or {"properties": {}})
        is_bare = schema.keys() <= _OF_NO_ARGUMENTS and not schema.get("required")
        if is_bare and schema.get("properties") == {}:
            return schema | {"additionalProperties": False}
        return schema


class Tool(BaseModel):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        """The tool as transformers describes one. Some templates fail on a key that is absent."""
        function = self.function
        return {
            "type": "function",
            "function": {
                "name": function.name,
                "description": function.description or "",
                "parameters": function.parameters or {"type": "object", "properties": {}},
            },
        }


Tools = Annotated[list[Tool] | None, Field(max_length=128), NoneIfEmpty]


class JsonSchema(BaseModel):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Annotated[JsonSchema | None, NoneIfEmpty] = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError('json_schema and the type "json_schema" go together')
        return self

    @property
    def asked_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must follow, if it must follow one."""
        if self.type == "text":
            return None
        return self.json_schema.content if self.json_schema else {"type": "object"}
