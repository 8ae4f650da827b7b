"""How a model is told of tools and writes its calls. `plan` works it out from the chat template."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from modelkiln.runtime.chat.arguments import JSON, SYNTAXES
from modelkiln.runtime.chat.arguments.syntax import Syntax, to_json

ID = "{id}"
"""The place of a call's id in a format's texts."""
ID_PATTERN = "[A-Za-z0-9]{9}"
ToolsIn = Literal["tools", "xml_tools", "system"]


class ToolFormat(BaseModel, frozen=True):
    """An answer's calls, as the texts around each name and each call's arguments:

    `marker` `start` NAME `after_name` ARGUMENTS (`between` NAME `after_name` ARGUMENTS)... `end`
    """

    marker: str
    """What sets calls apart from text. It is empty where they are bare JSON."""
    start: str
    after_name: str
    between: str | None
    """None where an answer holds one call at most."""
    end: str
    optional_marker: str = ""
    """What a model may put before bare JSON, though its template does not."""
    tools_in: ToolsIn = "tools"
    """The template's variable that takes the tools, or else the system message's key `tools`."""
    calls_in_content: bool = False
    """Whether the template leaves `tool_calls` out, so that they must be a message's text."""
    short_ids: bool = False
    """Whether the template refuses an id that is not nine letters and digits."""
    syntax: str = JSON
    """The name of the syntax in which arguments are written."""

    @property
    def stored(self) -> dict[str, Any]:
        """The fields as a version has them, where JSON goes without saying."""
        return self.model_dump(exclude={"syntax"} if self.syntax == JSON else None)

    @property
    def arguments(self) -> Syntax:
        """The syntax of a call's arguments."""
        return SYNTAXES[self.syntax]

    @property
    def trigger(self) -> str:
        """The text after which only calls can come, if the format has one."""
        return self.marker or self.optional_marker

    @property
    def texts(self) -> str:
        """All of the format's own text, in which its tokens can be looked for."""
        around = [self.trigger, self.start, self.after_name, self.between or "", self.end]
        return "\n".join(filter(None, [*around, self.arguments.texts]))

    def write(self, calls: Sequence[dict[str, Any]]) -> str:
        """Calls in OpenAI's form as the model writes them, for a format that has no ids."""
        written = []
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if isinstance(arguments, dict):
                arguments = self.arguments.write(arguments)
            elif self.syntax != JSON:
                raise TypeError("The arguments are no object.")
            elif not isinstance(arguments, str):
                arguments = to_json(arguments)
            written.append(name + self.after_name + arguments)
        return self.marker + self.start + (self.between or "").join(written) + self.end
