"""Reads a syntax that has JSON's structure, and strings of its own."""

import re
from abc import abstractmethod

from modelkiln.runtime.chat.arguments.grammar import JSON_WORDS
from modelkiln.runtime.chat.arguments.schema import Schema
from modelkiln.runtime.chat.arguments.syntax import Reader, Step

_WORD = re.compile(r"[-+.\w]+(?=[^-+.\w])")
_PUNCTUATION = {"(": "{", ")": "}", ",": ", ", ":": ": "}


class NestedReader(Reader):
    quotes: tuple[str, ...]
    """What may open a string."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._brackets: list[str] = []
        self._at_key = False
        self.quote = ""
        """What opened the string that is being read, if one is."""

    @abstractmethod
    def _bare_key(self, text: str) -> Step:
        """Read a key that has no quotes, with the mark that follows it."""

    @abstractmethod
    def _in_string(self, text: str) -> Step:
        """Read a part of a string. At its end, clear `quote`."""

    def _step(self, text: str) -> Step:
        if self.quote:
            return self._in_string(text)
        if text[0].isspace():
            return "", 1
        if quote := next(filter(text.startswith, self.quotes), None):
            self.quote, self._at_key = quote, False
            return '"', len(quote)
        if self._at_key and text[0] not in ")}":
            step = self._bare_key(text)
            self._at_key = not step
            return step
        if text[0] in "()[]{},:":
            return self._punctuation(text[0]), 1
        word = _WORD.match(text)
        return (JSON_WORDS.get(word[0], word[0]), word.end()) if word else None

    def _punctuation(self, mark: str) -> str:
        if mark in "([{":
            self._brackets.append(mark)
        elif mark in ")]}":
            self._brackets.pop()
        self.done = not self._brackets
        self._at_key = mark in "({," and self._brackets[-1] != "["
        return _PUNCTUATION.get(mark, mark)
