"""JSON as people write it: comments and trailing commas are allowed, and positions are kept.

The JSON5 libraries know neither `#` comments nor where a value stood, which errors need.
"""

import json
import re
from dataclasses import dataclass, field
from typing import NoReturn

MAX_DEPTH = 50
Location = tuple[str | int, ...]
_VERBATIM = ("system_message", "prompt")
"""The keys whose text the model reads. Other strings lose the white space around them."""

# Runs are bounded, because the regex engine keeps state for each repetition.
_SKIP = re.compile(r"(?:[\s\ufeff\u200b]+|(?://|#)[^\r\n]*|/\*.*?\*/|```\w*){1,999}", re.DOTALL)
_IN_STRING = re.compile(r'(?:[^"\\\r\n]+|\\.){1,999}')
_QUOTE = re.compile('"')
_ATOM = re.compile(r"true|false|null|-?(?:0|[1-9]\d{0,30})(?:\.\d+)?(?:[eE][+-]?\d+)?", re.ASCII)


class SyntaxProblem(Exception):
    def __init__(self, offset: int, message: str) -> None:
        super().__init__(message)
        self.offset = offset


@dataclass
class Document:
    text: str
    value: object = None
    offsets: dict[Location, int] = field(default_factory=dict)
    repeated: list[tuple[Location, int]] = field(default_factory=list)

    def offset(self, location: Location) -> int:
        """Where a value starts or, if it is absent, the nearest value that should hold it."""
        while location not in self.offsets:
            location = location[:-1]
        return self.offsets[location]


def parse(text: str) -> Document:
    parser = _Parser(Document(text))
    parser.skip()
    parser.document.offsets[()] = parser.at
    parser.document.value = parser.value(())
    if parser.skip():
        parser.fail("the end of the file")
    return parser.document


class _Parser:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.text = document.text
        self.at = 0

    def skip(self) -> str:
        """Pass spaces and comments, and return the next character."""
        while self.take(_SKIP):
            pass
        return self.text[self.at : self.at + 1]

    def take(self, pattern: re.Pattern[str]) -> str | None:
        match = pattern.match(self.text, self.at)
        if match is None:
            return None
        self.at = match.end()
        return match[0]

    def fail(self, expected: str) -> NoReturn:
        rest = self.text[self.at : self.at + 20]
        found = repr(rest.splitlines()[0]) if rest else "the end of the file"
        hint = ' Use straight double quotes (").' if rest[:1] in set("'“”‘’") else ""  # noqa: RUF001
        raise SyntaxProblem(self.at, f"expected {expected}, found {found}.{hint}")

    def string(self, expected: str) -> str:
        start = self.at
        opened = self.take(_QUOTE)
        while opened and self.take(_IN_STRING):
            pass
        if not (opened and self.take(_QUOTE)):
            self.at = start
            self.fail(expected)
        try:
            value: str = json.loads(self.text[start : self.at], strict=False)
            value.encode()
        except ValueError:
            raise SyntaxProblem(
                start, r"bad escape in a string. Write a backslash as \\."
            ) from None
        return value

    def value(self, location: Location) -> object:
        if len(location) > MAX_DEPTH:
            raise SyntaxProblem(self.at, f"nested more than {MAX_DEPTH} levels deep.")
        first = self.skip()
        if first == "{":
            members: dict[str, object] = {}
            while self.more("}", first=not members):
                start = self.at
                key = self.string("a key in quotes").strip()
                if key in members:
                    self.document.repeated.append(((*location, key), start))
                self.document.offsets[(*location, key)] = start
                if self.skip() != ":":
                    self.fail("':'")
                self.at += 1
                members[key] = self.value((*location, key))
            return members
        if first == "[":
            items: list[object] = []
            while self.more("]", first=not items):
                self.document.offsets[(*location, len(items))] = self.at
                items.append(self.value((*location, len(items))))
            return items
        if atom := self.take(_ATOM):
            return json.loads(atom)
        string = self.string("a value")
        return string if location and location[-1] in _VERBATIM else string.strip()

    def more(self, closer: str, *, first: bool) -> bool:
        """Move to the next member of an object or list, or past its end."""
        if first or self.skip() == ",":
            self.at += 1
        elif self.skip() != closer:
            self.fail(f"',' or '{closer}'")
        if self.skip() == closer:
            self.at += 1
            return False
        return True
