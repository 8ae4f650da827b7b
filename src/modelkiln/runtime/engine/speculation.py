"""Chooses drafts: guesses at an answer's next tokens, which one step of the model verifies.

A drafted token is accepted only if the answer's own sampler draws that very token. So drafts decide
how soon an answer comes, and never what it is. They come from the answer's grammar, from n-grams of
its context, or from a draft model, and are offered as far as they are likely to pay.
"""

import time
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate, takewhile
from operator import mul
from statistics import median
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from modelkiln.runtime.engine.cache_sizes import PAGE
from modelkiln.runtime.engine.draft_model import (
    CONFIDENCES,
    LONGEST_DRAFT,
    Wish,
    as_text,
    confidence,
)
from modelkiln.runtime.engine.model import FEW_TOKENS, Model
from modelkiln.runtime.engine.request import Request

_NGRAMS = (1, 2, 3, 5, 8, 16)
"""The lengths of the context's end that are looked for in it."""
_Evidence = tuple[Literal["grammar", "ngram", "model", "any of the model's"], int]
"""Where a drafted token is from, and the class of its n-gram's length or of its probability."""
_ANY_OF_THE_MODELS: _Evidence = ("any of the model's", 0)
_PRIORS = {
    "grammar": (0.9,),
    "ngram": (0.1, 0.25, 0.45, 0.65, 0.8, 0.93),
    "model": (0.15, 0.3, 0.5, 0.6, 0.8, 0.96),
    "any of the model's": (0.65,),
}
"""How often each class is taken to be accepted, until an answer shows otherwise."""
_PRIOR_WEIGHT = 6
_MEMORY = 0.98
"""What an answer's counts keep of their weight at each step, so that a source is tried again."""
_SURE = 0.8
"""The chance from which a free guess is offered without asking the draft model."""
_MARGIN = 1.2
"""How many times its cost a token must be worth, since speculating makes time dearer."""
_USUAL_COSTS = 0.2, 0.1
"""Those of a verified token and of a draft model's step, until they have been measured."""
_SAMPLES = 41
_CHEAPEST, _DEAREST = 0.05, 0.7
"""The bounds of a token's cost. One that nothing could pay would never be measured again."""


class _Guess(NamedTuple):
    token: int
    evidence: _Evidence


class _Guesser:
    """One answer's context, and how often its guesses have been right."""

    def __init__(self, request: Request) -> None:
        self.text = as_text(request.prompt)
        self.guesses: list[list[_Guess]] = []
        """What each source last guessed, whether or not that was offered."""
        self._tries, self._hits = (defaultdict[_Evidence, float](float) for _ in range(2))

    def read(self, request: Request) -> None:
        """Take the answer's new tokens, and hold the last guesses to them."""
        tokens = request.generated[len(self.text) - len(request.prompt) :]
        self.text += as_text(tokens)
        for counts in (self._tries, self._hits):
            for evidence in counts:
                counts[evidence] *= _MEMORY
        for guesses in self.guesses:
            for (guessed, evidence), token in zip(guesses, tokens, strict=False):
                kinds = [evidence, _ANY_OF_THE_MODELS] if evidence[0] == "model" else [evidence]
                for each in kinds:
                    self._tries[each] += 1
                    self._hits[each] += guessed == token
                if guessed != token:
                    break
        grammar = request.sampler.grammar
        forced = grammar.forced() if grammar else []
        self.guesses = [[_Guess(token, ("grammar", 0)) for token in forced], self._from_ngram()]

    def _from_ngram(self) -> list[_Guess]:
        """What followed the longest n-gram that ends the context, where it last came before."""
        text, guesses = self.text, []
        for length in _NGRAMS:
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            following = text[start + length : start + length + LONGEST_DRAFT]
            guesses = [
                _Guess(ord(token), ("ngram", bisect(_NGRAMS, matched) - 1))
                for matched, token in enumerate(following, length)
            ]
        return guesses

    def rate(self, evidence: _Evidence) -> float:
        prior = _PRIORS[evidence[0]][evidence[1]] * _PRIOR_WEIGHT
        return (prior + self._hits[evidence]) / (_PRIOR_WEIGHT + self._tries[evidence])

    def best(self, floor: float) -> list[tuple[int, float]]:
        """The draft that gains most, cut where a token's chance falls below `floor`."""
        drafts = []
        for guesses in self.guesses:
            chances = accumulate((self.rate(guess.evidence) for guess in guesses), mul)
            pairs = zip((guess.token for guess in guesses), chances, strict=True)
            drafts.append(list(takewhile(lambda pair: pair[1] >= floor, pairs)))
        return max(drafts, key=lambda draft: sum(chance - floor for _, chance in draft))


class _Costs:
    """What speculating has lately cost on this machine, in steps of some number of sequences.

    A machine's speed drifts, so each step is compared only with the one before it.
    """

    def __init__(self, sequences: int) -> None:
        self._sequences, self._drafted, self._seconds = sequences, 0, 0.0
        self._verifying, self._drafting = (deque([cost] * 4, _SAMPLES) for cost in _USUAL_COSTS)

    def doubt(self) -> None:
        """Count the usual costs again. What seemed too dear is otherwise never measured."""
        for samples, cost in zip((self._verifying, self._drafting), _USUAL_COSTS, strict=True):
            samples.append(cost)

    def per_token(self) -> float:
        """The cost of verifying one more token, in the tokens that plain steps would give."""
        return min(max(median(self._verifying), _CHEAPEST), _DEAREST)

    def per_draft_step(self) -> float:
        """The cost of a step of the draft model, as a share of a plain step."""
        return min(median(self._drafting), _DEAREST)

    def record_step(self, drafted: int, seconds: float) -> None:
        """Solve `seconds = plain * (1 + cost * drafted / sequences)` for this and the last."""
        if self._seconds and drafted != self._drafted:
            slope = (seconds - self._seconds) / (drafted - self._drafted)
            plain = seconds - slope * drafted
            self._verifying.append(slope * self._sequences / plain if plain > 0 else _DEAREST)
        self._drafted, self._seconds = drafted, seconds

    def record_draft_step(self, seconds: float) -> None:
        plain = self._seconds / (1 + self.per_token() * self._drafted / self._sequences)
        if plain:
            self._drafting.append(seconds / plain)


class Speculator:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._guessers = WeakKeyDictionary[Request, _Guesser]()
        self._costs = cache(_Costs)

    def drafts(
        self, batch: Sequence[Request], running: Sequence[Request]
    ) -> dict[Request, list[int]]:
        """Drafts for those of a batch of decoding requests for which one should pay."""
        model, costs = self._model, self._costs(len(batch))
        room = min(
            min(model.chunk, FEW_TOKENS) - len(batch),
            model.capacity - sum(request.length for request in running),
        )
        limits = {
            request: most for request in batch if (most := min(self._most(request), room)) > 0
        }
        for request in limits:
            if request not in self._guessers:
                self._guessers[request] = _Guesser(request)
                costs.doubt()
            self._guessers[request].read(request)
        if model.has_draft:
            self._ask_draft_model(limits, running, costs)
        offers = [
            (chance, request, token)
            for request, most in limits.items()
            for token, chance in self._guessers[request].best(_MARGIN * costs.per_token())[:most]
        ]
        drafts = defaultdict[Request, list[int]](list)
        for _, request, token in sorted(offers, key=lambda offer: -offer[0])[:room]:
            drafts[request].append(token)
        return dict(drafts)

    def _most(self, request: Request) -> int:
        """The longest draft that an answer has a use for.

        It has none while it is replayed, or while its last token may be in a page that is shared
        or is the first, which `Model` could not verify after.
        """
        if not max(len(request.prompt), PAGE) < request.computed == request.length - 1:
            return 0
        left = self._model.max_model_len - request.length
        if request.max_tokens is not None:
            left = min(left, request.max_tokens - len(request.generated))
        return min(left - 1, LONGEST_DRAFT)

    def _ask_draft_model(
        self, limits: Mapping[Request, int], running: Sequence[Request], costs: _Costs
    ) -> None:
        cost = _MARGIN * (costs.per_token() + costs.per_draft_step())
        wishes, guessers = {}, {request.id: self._guessers[request] for request in limits}
        for request, most in limits.items():
            guesser = guessers[request.id]
            floor = cost / guesser.rate(_ANY_OF_THE_MODELS)
            if floor < 1 and not guesser.best(_SURE):
                rates = [guesser.rate(("model", n)) for n in range(len(CONFIDENCES) + 1)]
                wishes[request.id] = Wish(guesser.text, len(request.generated), most, rates, floor)
        if not wishes:
            return
        start = time.perf_counter()
        proposed = self._model.propose(wishes, [request.id for request in running])
        if steps := max(map(len, proposed.values()), default=0):
            costs.record_draft_step((time.perf_counter() - start) / steps)
        for owner, tokens in proposed.items():
            guesses = [_Guess(drawn.token, ("model", confidence(drawn))) for drawn in tokens]
            guessers[owner].guesses.append(guesses)

    def record(self, sequences: int, drafted: int, seconds: float) -> None:
        """Learn what a decoding step cost."""
        self._costs(sequences).record_step(drafted, seconds)
