"""A small model that continues sequences greedily, so that the served one can verify its tokens.

It keeps what it has read of each sequence, also once that has ended, since a chat's next turn
begins with the same tokens. Tokens are the characters of a `str` here, which compares quickly.
"""

import itertools
from bisect import bisect, bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.runtime.engine.cache_sizes import REVOCABLE
from modelkiln.runtime.engine.draws import Draw, Drawn

if TYPE_CHECKING:
    from modelkiln.runtime.engine.model import Model

LONGEST_DRAFT = REVOCABLE - 1
CONFIDENCES = (0.2, 0.35, 0.5, 0.7, 0.9)
"""The bounds between the classes of a drafted token's probability."""
_READ_A_TOKEN = 32
"""How many unread tokens each token of an answer makes worth reading.

A short answer to a long prompt would end before the draft model had paid for reading that.
"""
_LIKELIEST = Draw(temperature=1, top_k=1)


def as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def confidence(drawn: Drawn) -> int:
    """The class of a drafted token's probability."""
    return bisect(CONFIDENCES, drawn.probability)


class Wish(NamedTuple):
    """What is asked of the draft model for one sequence."""

    text: str
    generated: int
    most: int
    """The most tokens to draft."""
    rates: Sequence[float]
    """How often tokens of each class of confidence are accepted."""
    floor: float
    """Drafting stops once the chance that all tokens so far are accepted is below this."""


@dataclass(eq=False)
class _Sequence:
    text: str = ""
    """What the KV cache holds."""
    number: int = field(default_factory=itertools.count().__next__)

    def shared(self, text: str) -> int:
        """How many tokens at the start of `text` are held."""
        lengths = range(1, len(self.text) + 1)
        return bisect_left(lengths, True, key=lambda n: not text.startswith(self.text[:n]))


def _likeliest(logits: Array) -> Drawn | None:
    token = int(logits.argmax())
    if not np.isfinite(logits[token]):
        return None
    return Drawn(token, 1 / float(np.exp(logits - logits[token]).sum()))


class DraftModel:
    def __init__(self, model: "Model") -> None:
        self._model = model
        self._sequences: dict[int, _Sequence] = {}
        """What is held for each of the served model's sequences, the oldest first."""

    def propose(
        self, wishes: Mapping[int, Wish], running: Collection[int]
    ) -> dict[int, list[Drawn]]:
        """Drafts for those of the sequences whose tokens it has read by now."""
        feeds, room = {}, self._model.chunk
        for owner, wish in wishes.items():
            if len(wish.text) + wish.most > self._model.max_model_len:
                continue
            unread = self._catch_up(self._sequence_of(owner, wish.text, running), wish)
            if 0 < len(unread) <= room:
                feeds[owner], room = unread, room - len(unread)
            elif unread and not feeds:
                self._make_room({owner: room}, running)
                self._step({owner: unread[:room]})
                return {}
        self._make_room({n: len(unread) + wishes[n].most for n, unread in feeds.items()}, running)
        drafts: dict[int, list[Drawn]] = {owner: [] for owner in feeds}
        chances = dict.fromkeys(feeds, 1.0)
        while feeds:
            results, feeds = self._step(feeds), {}
            for owner, drawn in results.items():
                wish = wishes[owner]
                drafts[owner].append(drawn)
                chances[owner] *= wish.rates[confidence(drawn)]
                if len(drafts[owner]) < wish.most and chances[owner] >= wish.floor:
                    feeds[owner] = chr(drawn.token)
        return drafts

    def _sequence_of(self, owner: int, text: str, running: Collection[int]) -> _Sequence:
        """A sequence's tokens. A new one takes over the ended one with which it shares most."""
        if owner not in self._sequences:
            ended = {n: own.shared(text) for n, own in self._sequences.items() if n not in running}
            best = max(ended, key=ended.__getitem__, default=None)
            # A chat is not worth losing for the few tokens with which all prompts begin.
            if best is not None and 2 * ended[best] > len(self._sequences[best].text):
                self._sequences[owner] = self._sequences.pop(best)
        return self._sequences.setdefault(owner, _Sequence())

    def _catch_up(self, sequence: _Sequence, wish: Wish) -> str:
        """Forget rejected tokens, and return those still to read, if that is worth it."""
        kept = sequence.shared(wish.text[:-1])
        if wrong := len(sequence.text) - kept:
            if self._model.can_pop(sequence.number, wrong):
                self._model.pop_tokens(sequence.number, wrong)
            else:  # a state that cannot go so far back begins again
                self._model.remove_sequence(sequence.number)
                kept = 0
            sequence.text = sequence.text[:kept]
        return wish.text[kept:] if len(wish.text) - kept <= _READ_A_TOKEN * wish.generated else ""

    def _make_room(self, more: Mapping[int, int], running: Collection[int]) -> None:
        """Forget ended sequences, until the others have room for some more tokens."""
        model, held = self._model, self._sequences
        for owner in [owner for owner in held if owner not in running]:
            tokens = sum(len(sequence.text) for sequence in held.values()) + sum(more.values())
            if tokens > model.capacity or len(held) > model.sequences:
                model.remove_sequence(held.pop(owner).number)

    def _step(self, feeds: Mapping[int, str]) -> dict[int, Drawn]:
        """Read some tokens, and give the likeliest after each sequence whose logits are finite."""
        model, tokens = self._model, {}
        for owner, text in feeds.items():
            self._sequences[owner].text += text
            tokens[self._sequences[owner].number] = list(map(ord, text))
        function = "decode" if len(feeds) == 1 else "batch_decode"
        model.forward("batch_prefill" if max(map(len, feeds.values())) > 1 else function, tokens)
        if model.samples:
            results = model.sample([(row, _LIKELIEST) for row in range(len(feeds))])
        else:
            results = [_likeliest(row[: model.vocab_size]) for row in model.logits()]
        return {owner: drawn for owner, drawn in zip(feeds, results, strict=True) if drawn}
