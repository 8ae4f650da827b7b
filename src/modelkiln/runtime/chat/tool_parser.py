"""Parts an answer's tool calls from its text, as the text comes.

A grammar holds the model to the format once calls have begun, so they need no checking here.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from modelkiln.manifest.chat import NAME_PATTERN
from modelkiln.runtime.chat.arguments.schema import Schema
from modelkiln.runtime.chat.arguments.syntax import Reader
from modelkiln.runtime.chat.tool_format import ID, ID_PATTERN, ToolFormat

_TYPED = '{"type":"function",'
"""How Llama often begins a call, after the example of its tools' descriptions."""


class CallDelta(NamedTuple):
    number: int
    name: str | None
    """The tool's name, in a call's first delta."""
    arguments: str


class Parsed(NamedTuple):
    content: str
    calls: list[CallDelta]


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _pattern(text: str) -> str:
    """A regular expression for a format's text, with any white space and any id."""
    pieces = (r"\s*".join(map(re.escape, _squeezed(piece))) for piece in text.split(ID))
    return rf"\s*{ID_PATTERN}\s*".join(pieces)


def _after(text: str, count: int) -> str:
    """What follows a text's first `count` characters that are not white space."""
    return re.sub(rf"(\s*\S){{{count}}}", "", text, count=1)


class ToolCallParser:
    """Calls begin at the format's marker, or with an answer that starts as a call's JSON does.

    Until calls have begun, `copy.copy` gives a parser that goes on by itself.
    """

    def __init__(self, form: ToolFormat, tools: Mapping[str, Schema], *, json_answer: bool) -> None:
        """With `json_answer`, the other text is JSON too, so a call must be the whole answer."""
        self._form, self._tools, self._json_answer = form, tools, json_answer
        self._openings = self._bare_openings(tools)
        self._held, self._at_start = "", True
        self.opening: str | None = None
        """Once calls have begun: what followed their marker, in the text that began them."""
        self.count = 0
        self._reader: Reader | None = None

    def _bare_openings(self, names: Collection[str]) -> dict[str, str]:
        """Each start of an answer that is a call with no marker, and the format's text for it."""
        form = self._form
        if not form.start.lstrip().startswith(("{", "[")) or ID in form.start + form.after_name:
            return {}
        texts = [form.start + name + form.after_name for name in names]
        if not (form.marker or self._json_answer):
            texts = [form.start]
        openings = {_squeezed(text): text.rstrip() for text in texts}
        if not form.marker:
            openings |= {_TYPED + start[1:]: text for start, text in openings.items()}
        return openings

    def add(self, text: str, *, last: bool) -> Parsed:
        """Take more text, and return what is final. A possible marker is held until the `last`."""
        self._held += text
        content = self._content(last=last) if self.opening is None else ""
        return Parsed(content, [] if self.opening is None else self._calls())

    def _content(self, *, last: bool) -> str:
        text, trigger = self._held, self._form.trigger
        if self._at_start:
            start = _squeezed(text)
            if found := next(filter(start.startswith, self._openings), None):
                self._held = self.opening = self._openings[found] + _after(text, len(found))
                return ""
            if trigger and text.lstrip().startswith(trigger):
                self._held = self.opening = text.partition(trigger)[2]
                return ""
            possible = [_squeezed(trigger), *self._openings]
            if not last and any(opening.startswith(start) for opening in possible):
                return ""
            self._at_start = False
        final = len(text)
        if trigger and not self._json_answer:
            content, found, calls = text.partition(trigger)
            if found:
                self._held = self.opening = calls
                return content.rstrip()
            if not last:
                begun = max(n for n in range(len(trigger)) if text.endswith(trigger[:n]))
                final = len(text[: len(text) - begun].rstrip())
        self._held = text[final:]
        return text[:final]

    def _calls(self) -> list[CallDelta]:
        deltas = []
        while self._held:
            name = None
            if not self._reader or self._reader.done:
                if not (head := self._head()):
                    break
                name, self._held = head[1], self._held[head.end() :]
                # A grammar is about to refuse the token that ended an unknown name.
                self._reader = self._form.arguments.reader(self._tools.get(name, {}))
                self.count += 1
            arguments, self._held = self._reader.read(self._held)
            if name or arguments:
                deltas.append(CallDelta(self.count - 1, name, arguments))
            if not self._reader.done:
                break
        return deltas

    def _head(self) -> re.Match[str] | None:
        """The text up to the next call's arguments, with the tool's name as its group."""
        form = self._form
        if (before := form.between if self.count else form.start) is None:
            return None
        opening = f"(?={re.escape(form.arguments.opening)})"
        parts = [_pattern(before), f"({NAME_PATTERN}?)", _pattern(form.after_name), opening]
        return re.match(r"\s*" + r"\s*".join(filter(None, parts)), self._held)
