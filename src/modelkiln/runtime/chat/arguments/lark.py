"""Collects the rules of a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from modelkiln.runtime.chat.arguments.schema import Schema


def quoted(text: str) -> str:
    """The Lark string for a text, which only ordinary tokens can spell."""
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def other_than(terminal: str, texts: Sequence[str]) -> str:
    """A terminal's expression for what another matches, but for these texts."""
    return f"{terminal} & ~{either(map(quoted, texts))}" if texts else terminal


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` has the ids of the markers that are tokens of their own."""
        self._tokens = tokens
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self.unenforced = set[str]()
        """The keywords of schemas that the rules do not hold an answer to."""

    def source(self, start: str) -> str:
        """The whole grammar, which matches the expression `start`."""
        rules = {"start": start} | self._bodies
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def pieces(self, text: str) -> list[str]:
        """A format's text, cut around the markers that are tokens."""
        tags = sorted((tag for tag in self._tokens if tag in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]
        return list(filter(None, pieces))

    def literal(self, text: str) -> str:
        """The expression for exactly this text of a format, with its markers as tokens."""
        return " ".join(
            f"<[{self._tokens[piece]}]>" if piece in self._tokens else quoted(piece)
            for piece in self.pieces(text)
        )

    def reserve(self, prefix: str = "rule") -> str:
        """A new name, which `define` must give a body."""
        name = f"{prefix}{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = self.reserve(prefix)
            self.define(name, body)
        return self._names[prefix, body]

    def rule(self, body: str) -> str:
        """The name of a rule with this body."""
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        """The name of a terminal with this body, which may have `&` and `~`, and no token."""
        return self._named("TERMINAL", body)

    def ended(self, terminal: str, end: str) -> str:
        """The expression for a text and then its `end`, of which a greedy lexer takes no part."""
        first = self.pieces(end)[0]
        if first in self._tokens:
            return f"{self.terminal(terminal)} {self.literal(end)}"
        whole = self.terminal(f"({terminal}) {quoted(first)}")
        return f"{whole} {self.literal(end.removeprefix(first))}"

    def json(self, schema: Schema) -> str:
        """The name of a rule for the JSON that conforms to a schema."""
        return self.rule(f"%json {json.dumps(schema)}")
