"""Arguments as a JSON object: `{"city": "Oslo", "days": 3}`."""

from modelkiln.runtime.chat.arguments.schema import Schema
from modelkiln.runtime.chat.arguments.syntax import Reader, Step, Syntax, to_json


class _Reader(Reader):
    """Passes the text on, as far as it belongs to the object."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._depth, self._in_string, self._escaped = 0, False, False

    def _step(self, text: str) -> Step:
        length = 0
        for character in text:
            length += 1
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
            if not self._depth:
                self.done = True
                break
        return text[:length], length


SYNTAX = Syntax("{", to_json, _Reader, lambda schema, lark: lark.json(schema))
