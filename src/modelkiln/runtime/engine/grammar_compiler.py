"""Compiles JSON schemas and a model's format of tool calls to llguidance's matchers."""

from collections.abc import Mapping

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from modelkiln.runtime.chat.arguments.lark import Lark, quoted
from modelkiln.runtime.chat.arguments.schema import Schema, SchemaError
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.messages import THINKING_TAGS
from modelkiln.runtime.chat.token_bytes import TokenBytes
from modelkiln.runtime.chat.tool_format import ID, ID_PATTERN
from modelkiln.runtime.engine.grammar import CompiledGrammar
from modelkiln.runtime.engine.grammar_schema import LIMITS

_GAP = r"/[ \n]{1,2}/?"
"""The white space that may come before an answer."""


class _Vocabulary:
    """A tokenizer as llguidance takes one. Its special tokens are never part of a text."""

    bos_token_id = None

    def __init__(self, dialogue: Dialogue, size: int, special: set[int], end: int) -> None:
        self._tokenizer, spelled = dialogue.tokenizer, TokenBytes(dialogue.tokenizer)
        self.tokens = [spelled[token] for token in range(size)]
        self.special_token_ids, self.eos_token_id = sorted(special), end
        self._special, self._skipped = special, len(self._encode("\n"))
        ordinary = ((data, n) for n, data in enumerate(self.tokens) if n not in special)
        self._bytes = {data[0]: token for data, token in ordinary if len(data) == 1}

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _spells(self, tokens: list[int], data: bytes) -> bool:
        is_text = all(token < len(self.tokens) and token not in self._special for token in tokens)
        return is_text and b"".join(self.tokens[token] for token in tokens) == data

    def __call__(self, given: str | bytes) -> list[int]:
        """The tokens of a text that a grammar forces, as it would have them within a longer one."""
        text = given if isinstance(given, str) else given.decode()
        if self._spells(tokens := self._encode(text), data := text.encode()):
            return tokens
        # SentencePiece puts a space before a text, and not after a line break.
        if self._spells(tokens := self._encode("\n" + text)[self._skipped :], data):
            return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]


class GrammarCompiler:
    def __init__(self, dialogue: Dialogue, vocab_size: int) -> None:
        """Index a model's vocabulary, which takes about a second."""
        self._dialogue, self._form = dialogue, dialogue.tool_format
        self._stop_ids = [token for token in dialogue.stop_ids if token < vocab_size]
        if not self._stop_ids:
            raise SchemaError("This model has no end token, which a grammar needs. Leave it out.")
        added = dialogue.tokenizer.get_added_tokens_decoder()
        self._tags = {
            token.content: number
            for number, token in added.items()
            if number < vocab_size
            and (number in dialogue.markers or token.content in THINKING_TAGS)
        }
        special = {*self._stop_ids, *self._tags.values()}
        vocabulary = _Vocabulary(dialogue, vocab_size, special, self._stop_ids[0])
        self._token_bytes = vocabulary.tokens
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=self._stop_ids)

    def compile(
        self,
        answer: Schema | None,
        tools: Mapping[str, Schema] | None = None,
        *,
        must_call: bool = False,
        parallel: bool = True,
        may_think: bool = False,
    ) -> CompiledGrammar:
        """The grammar of an answer that conforms to a schema, or calls tools, or does either."""
        calls = self._calls(tools, parallel=parallel, chosen=not must_call) if tools else None
        answers = [calls] if calls and (must_call or answer is not None) else []
        if answer is not None and not must_call:
            lark = Lark(self._tags)
            answers.append(self._matcher(lark, lark.json(answer)))
        trigger = Lark(self._tags).pieces(self._form.trigger if self._form else "")
        return CompiledGrammar(
            self._token_bytes,
            self._tokenizer.tokenize_bytes,
            self._stop_ids,
            answers,
            self._thinking() if answers and may_think else None,
            calls,
            [token for piece in trigger for token in self._tokens_of(piece)],
        )

    def _matcher(self, lark: Lark, answer: str) -> LLMatcher:
        """The matcher of answers that are this expression of a grammar."""
        grammar = LLMatcher.grammar_from_lark(lark.source(f"{_GAP} {answer}"))
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # which finds a grammar that no token can begin
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:300]
            raise SchemaError(f"The grammar cannot be compiled: {cause}. Simplify the schemas.")
        return matcher

    def _tokens_of(self, piece: str) -> list[int]:
        return [self._tags[piece]] if piece in self._tags else self._tokenizer.tokenize_str(piece)

    def _thinking(self) -> LLMatcher | None:
        """The opening tags that the model knows: as a token, or as its template spells them."""
        lark, tags = Lark(self._tags), THINKING_TAGS[::2]
        openings = [lark.literal(tag) for tag in tags if lark.pieces(tag)[0] in self._tags]
        openings += [quoted(tag) for tag in tags if self._dialogue.mentions(tag)]
        if not openings:
            return None
        return self._matcher(lark, f"({' | '.join(openings)}) /(?s:.+)/")

    def _calls(self, tools: Mapping[str, Schema], *, parallel: bool, chosen: bool) -> LLMatcher:
        """The calls' grammar. A model that has `chosen` to call may spell the marker in pieces."""
        form, lark = self._form, Lark(self._tags)
        assert form

        def exactly(text: str) -> str:
            return f" /{ID_PATTERN}/ ".join(map(lark.literal, text.split(ID)))

        marker = exactly(form.trigger)
        if marker and chosen:
            marker += f" | {quoted(form.trigger)}"
        if marker:
            marker = f"({marker})" if form.marker else f"({marker})?"
        each = [
            f"{exactly(name + form.after_name)} {form.arguments.grammar(schema, lark)}"
            for name, schema in tools.items()
        ]
        call = lark.rule(" | ".join(each))
        more = f"({exactly(form.between)} {call})*" if parallel and form.between else ""
        calls = f"{marker} {exactly(form.start)} {call} {more} {exactly(form.end)}"
        return self._matcher(lark, calls)
