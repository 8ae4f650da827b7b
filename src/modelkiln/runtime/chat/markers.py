"""Keeps the markers of turns that a message spells out as text, so that it cannot forge a turn.

A prompt is rendered a second time, from messages in which a random number stands for each
character that could begin a marker. The markers that this rendering has are the template's own.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from modelkiln.runtime.chat.messages import THINKING_TAGS

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer

_STRUCTURE = frozenset(
    """system developer user assistant tool role content type text id name function arguments
    tool_calls tool_call_id reasoning_content reasoning thinking description parameters properties
    required image""".split()
)
"""The keys and values by which a template finds its way in messages and tools."""
_THINKING_TAG = re.compile(f"({'|'.join(map(re.escape, THINKING_TAGS))})")


def _is_tag(content: str) -> bool:
    """Whether an added token is more than a word, or than punctuation and white space."""
    return bool(re.search(r"[^\W_]", content) and re.search(r"[^\w\s]", content))


class Mask:
    """Breaks some markers wherever a text could spell them, even along with another text."""

    def __init__(self, markers: Collection[str]) -> None:
        # Digits survive whatever a template does to text, such as `tojson` and `upper`.
        self._secret = str(10**11 + secrets.randbelow(9 * 10**11))
        initials = {ord(marker.lstrip()[0]) for marker in markers}
        self._numbers = {code: f"{self._secret}{code:07}" for code in initials}

    def apply(self, value: Any, *, thinking: bool = False) -> Any:
        """A JSON value with the mask in its strings. Answers' texts keep their thinking's tags."""
        if isinstance(value, dict):
            thinking = thinking or value.get("role") == "assistant"
            return {
                self.apply(key): self.apply(each, thinking=thinking and key in ("content", "text"))
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self.apply(item, thinking=thinking) for item in value]
        if not isinstance(value, str) or value in _STRUCTURE:
            return value
        pieces = _THINKING_TAG.split(value) if thinking else [value]
        pieces[::2] = [piece.translate(self._numbers) for piece in pieces[::2]]
        return "".join(pieces)

    def remove(self, masked: str) -> str:
        for code, number in self._numbers.items():
            masked = masked.replace(number, chr(code))
        return masked


class Markers:
    """A tokenizer's special tokens, and the other added tokens that set roles and calls apart."""

    def __init__(self, tokenizer: "Tokenizer", prompts: Iterable[str]) -> None:
        """Find the markers in `prompts`, which have each kind of message and no user's text."""
        self._tokenizer, written = tokenizer, "".join(prompts)
        self.tokens: dict[int, AddedToken] = {
            number: token
            for number, token in tokenizer.get_added_tokens_decoder().items()
            if token.content.strip()
            if token.special
            or (
                token.content in written
                and _is_tag(token.content)
                and token.content not in THINKING_TAGS
            )
        }
        self._stand_in = f"<{secrets.token_hex(16)}>"

    @cached_property
    def _literal_tokenizer(self) -> "Tokenizer":
        """The tokenizer, with no markers but a stand-in for those that are meant."""
        from tokenizers import AddedToken

        saved = json.loads(self._tokenizer.to_str())
        for token in saved["added_tokens"]:
            token["special"] = token["id"] in self.tokens
        literal = self._tokenizer.from_str(json.dumps(saved))
        literal.encode_special_tokens = True
        literal.add_tokens([AddedToken(self._stand_in, normalized=False)])
        return literal

    def split(self, masked: str, among: Collection[int]) -> tuple[list[str], list[int]]:
        """The texts of a masked prompt, and the markers between them, of those `among`."""
        ids = {self.tokens[number].content: number for number in among}
        longest_first = sorted(ids, key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, longest_first))})", masked)
        return pieces[::2], [ids[marker] for marker in pieces[1::2]]

    def encode(self, between: Iterable[str], meant: list[int]) -> list[int]:
        """The tokens of a prompt whose only markers are those `meant`, with texts around each."""
        texts = list(between)
        for place, number in enumerate(meant):
            if self.tokens[number].lstrip:
                texts[place] = texts[place].rstrip()
            if self.tokens[number].rstrip:
                texts[place + 1] = texts[place + 1].lstrip()
        whole = self._stand_in.join(texts)
        (encoding,) = self._literal_tokenizer.encode_batch_fast([whole], add_special_tokens=False)
        stand_in, remaining = self._literal_tokenizer.token_to_id(self._stand_in), iter(meant)
        return [next(remaining) if token == stand_in else token for token in encoding.ids]
