"""The syntaxes in which models write a tool call's arguments, with a file for each."""

from modelkiln.runtime.chat.arguments import gemma, json_object, pythonic, xml_parameters
from modelkiln.runtime.chat.arguments.syntax import Syntax

JSON = "json"
SYNTAXES: dict[str, Syntax] = {
    JSON: json_object.SYNTAX,
    "xml": xml_parameters.SYNTAX,
    "pythonic": pythonic.SYNTAX,
    "gemma": gemma.SYNTAX,
}
"""Each syntax, by the name that a version stores."""
