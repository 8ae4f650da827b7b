"""Holds one answer to a grammar, token by token.

Thinking, and text that may turn into calls, are free and need no mask. The parsers that read the
answer for the client also read it here, and say where a grammar takes over.
"""

import codecs
from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass
from functools import reduce

import numpy as np
from llguidance import LLMatcher

from modelkiln._util.tensors import Array
from modelkiln.errors import InputError
from modelkiln.runtime.chat.reasoning import ReasoningParser
from modelkiln.runtime.chat.tool_parser import ToolCallParser


@dataclass(frozen=True)
class CompiledGrammar:
    """What the answers to one request share. Its matchers never take a token: their copies do."""

    token_bytes: Sequence[bytes]
    tokenize: Callable[[bytes], list[int]]
    stop_ids: Collection[int]
    answers: list[LLMatcher]
    """The forms that the answer may take. With none, it may be any text."""
    thinking: LLMatcher | None = None
    """The tag with which the model may open its thinking, before one of `answers`."""
    calls: LLMatcher | None = None
    trigger: Sequence[int] = ()
    """The tokens of the marker with which `calls` begins."""


class Grammar:
    def __init__(
        self,
        compiled: CompiledGrammar,
        reasoning: ReasoningParser | None = None,
        tool_calls: ToolCallParser | None = None,
    ) -> None:
        """Follow a new answer, with copies of the parsers that will read it."""
        self._compiled, self._half_character = compiled, b""
        self._reasoning, self._tool_calls = copy(reasoning), copy(tool_calls)
        self._matchers: list[LLMatcher] = []
        self._calling = False
        if compiled.answers and not self._is_thinking:
            first = filter(None, [compiled.thinking, *compiled.answers])
            self._matchers = [matcher.deep_copy() for matcher in first]

    @property
    def _is_thinking(self) -> bool:
        return bool(self._reasoning and self._reasoning.is_thinking)

    @property
    def decides_end(self) -> bool:
        """Whether the answer may end only where the grammar does, and so at no stop string."""
        return self._calling or bool(self._compiled.answers)

    def allowed(self) -> Array | None:
        """Whether each token may come next, or None in free text, where `accept` refuses a few."""
        if not self._matchers:
            return None
        masks = [np.frombuffer(m.compute_bitmask(), np.uint8) for m in self._matchers]
        self._require_sound()
        count = len(self._compiled.token_bytes)
        return np.unpackbits(reduce(np.bitwise_or, masks), count=count, bitorder="little").view(
            bool
        )

    def forced(self) -> list[int]:
        """The tokens that come next, as far as the grammar allows only one continuation."""
        return self._matchers[0].compute_ff_tokens() if len(self._matchers) == 1 else []

    def accept(self, token: int) -> bool:
        """Take the answer's next token, unless it cannot come here. Nothing changes then."""
        if token in self._compiled.stop_ids:
            return bool(self._matchers) or not self.decides_end
        if self._calling:
            self._advance(token)
            return True
        data = self._half_character + self._compiled.token_bytes[token]
        text, length = codecs.utf_8_decode(data, "replace", False)
        reasoning, tool_calls, half = copy(self._reasoning), copy(self._tool_calls), data[length:]
        if reasoning:
            text = reasoning.add(text, last=False).content
        if tool_calls:
            tool_calls.add(text, last=False)
        if reasoning and reasoning.is_thinking:
            self._matchers = []
        elif tool_calls and tool_calls.opening is not None:
            if not self._begin_calls(tool_calls.opening.encode() + half):
                return False
        elif self._is_thinking and self._compiled.answers:
            if not self._begin(self._compiled.answers, (), text.encode() + half):
                return False
        elif self._matchers:
            self._advance(token)
        self._reasoning, self._tool_calls, self._half_character = reasoning, tool_calls, half
        return True

    def _begin_calls(self, opening: bytes) -> bool:
        assert self._compiled.calls
        self._calling = self._begin([self._compiled.calls], self._compiled.trigger, opening)
        return self._calling

    def _begin(self, matchers: list[LLMatcher], first: Sequence[int], written: bytes) -> bool:
        """Go on with those matchers that take what the model has written already, if any does."""
        tokens = [*first, *self._compiled.tokenize(written)]
        copies = (matcher.deep_copy() for matcher in matchers)
        if fitting := [matcher for matcher in copies if matcher.consume_tokens(tokens)]:
            self._matchers = fitting
        return bool(fitting)

    def _advance(self, token: int) -> None:
        if fitting := [matcher for matcher in self._matchers if matcher.consume_token(token)]:
            self._matchers = fitting
        self._require_sound()

    def _require_sound(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                cause = matcher.get_error().partition("\n")[0][:200]
                raise InputError(
                    f"The grammar of this request failed during the answer: {cause}. Simplify "
                    "the schema."
                )
