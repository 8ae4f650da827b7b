"""OpenAI's `tools` and `tool_choice`, and the calls in a reply."""

import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, model_validator
from typing_extensions import Self

from modelkiln._util.text import some
from modelkiln.manifest.chat import NoneIfEmpty, Tool, Tools
from modelkiln.runtime.chat.arguments.schema import Schema
from modelkiln.runtime.chat.tool_format import ToolFormat
from modelkiln.runtime.chat.tool_parser import CallDelta
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.replies import Json
from modelkiln.runtime.serve.response_format import enforced

NO_TOOLS = (
    "This version does not support tools: its chat template has no format of calls that modelkiln "
    'knows, or an earlier release delivered it. Leave `tools` out, set tool_choice to "none", or '
    "serve another: `kiln show` says which have tools. In Open WebUI, turn off the model's "
    "capability Builtin Tools."
)


class ToolUse(BaseModel):
    """The parameters of a chat completion that offer tools."""

    tools: Tools = None
    tool_choice: Annotated[Literal["none", "auto", "required"] | Tool | None, NoneIfEmpty] = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_unwanted_tools(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("tool_choice") == "none":
            return given | {"tools": None}
        return given

    @model_validator(mode="after")
    def _can_be_called(self) -> Self:
        names = [tool.function.name for tool in self.tools or ()]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"two tools are named {min(twice)}")
        if isinstance(choice := self.tool_choice, Tool) and choice.function.name not in names:
            raise ValueError(f"tool_choice names {choice.function.name}, which is not in tools")
        if self.tool_choice == "required" and not names:
            raise ValueError('the tool_choice "required" needs tools')
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or isinstance(self.tool_choice, Tool)

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls is not False and not isinstance(self.tool_choice, Tool)

    def callable_tools(self, calls: ToolFormat | None) -> tuple[dict[str, Schema], list[str]]:
        """The schema of each tool that may be called, and a warning of what they leave out."""
        schemas, unenforced = {}, []
        for number, tool in enumerate(self.tools or ()):
            function, choice = tool.function, self.tool_choice
            if isinstance(choice, Tool) and choice.function.name != function.name:
                continue
            param, schema = f"tools.{number}.function.parameters", function.arguments_schema()
            if schema["type"] != "object":
                message = f'{param}: arguments are an object. Give the type "object".'
                raise ApiError(400, message, "invalid_json_schema", param)
            found = enforced(schema, param, strict=bool(function.strict), calls=calls)
            schemas[function.name] = found.schema
            unenforced += [f"`{keyword}` in {function.name}" for keyword in found.unenforced]
        warning = f"The model is told of these, and not held to them: {some(unenforced)}."
        return schemas, [warning] if unenforced else []


def call_deltas(calls: Iterable[CallDelta]) -> list[Json]:
    """Calls, or pieces of them, as a chunk's `tool_calls`."""
    deltas: list[Json] = []
    for number, name, arguments in calls:
        delta: Json = {"index": number, "function": {"arguments": arguments}}
        if name is not None:
            delta |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            delta["function"] = {"name": name, "arguments": arguments}
        deltas.append(delta)
    return deltas
