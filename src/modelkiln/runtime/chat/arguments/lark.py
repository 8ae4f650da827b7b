"""Collects the rules of a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from modelkiln.runtime.chat.arguments.schema import Schema


def quoted(text: str) -> str:
    """The Lark string for a text, which only ordinary tokens can spell."""
    return json.dumps(text, ensure_ascii=False)


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` has the ids of the markers that are tokens of their own."""
        self._tokens = tokens
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}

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

    def rule(self, body: str) -> str:
        """The name of a rule with this body."""
        name = self._names.setdefault(body, f"r{len(self._bodies)}")
        self._bodies[name] = body
        return name

    def json(self, schema: Schema) -> str:
        """The name of a rule for the JSON that conforms to a schema."""
        return self.rule(f"%json {json.dumps(schema)}")
