"""Chooses each token of an answer, with transformers' logits processors in their order."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from modelkiln._util.tensors import Array
from modelkiln.errors import InputError
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.engine.cutoffs import CUTOFFS
from modelkiln.runtime.engine.draws import EDIT, Draw
from modelkiln.runtime.engine.model import require_finite

if TYPE_CHECKING:  # only a request with a grammar needs llguidance
    from modelkiln.runtime.engine.grammar import Grammar

GREEDY = 1e-5
"""The highest temperature at which the top token is taken, as in MLC's engine."""


def _softmax(scores: Array) -> Array:
    probs = np.exp(scores - scores.max())
    return np.asarray(probs / probs.sum())


def _known(tokens: Collection[int], vocab_size: int) -> list[int]:
    """The tokens that have a score. A model's config may name others."""
    return [token for token in tokens if token < vocab_size]


def _masked(scores: Array, logits: Array, allowed: Array) -> tuple[Array | None, Array]:
    """The ids that a grammar allows, with their scores, or None with the scores of all.

    Where the parameters forbid all that it allows, they give way, and the scores are the logits.
    """
    ids = None
    if 0 < np.count_nonzero(allowed) < len(allowed) // 2:  # else picking them out costs more
        ids = np.flatnonzero(allowed)
        scores = scores[ids]
    else:
        scores[np.flatnonzero(~allowed)] = -math.inf
    if scores.max() > -math.inf:
        return ids, scores
    return None, np.where(allowed, logits.astype(np.float64), -math.inf)


class Sampler:
    """Samples one answer, with its own generator, so other requests cannot change its draws."""

    def __init__(
        self,
        params: Sampling,
        prompt: Sequence[int] = (),
        stop_ids: Collection[int] = (),
        seed: int | None = None,
        grammar: "Grammar | None" = None,
    ) -> None:
        self._params, self._stop_ids, self.grammar = params, stop_ids, grammar
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._tokens, self._generated = list(prompt), Counter[int]()
        self._refused: list[int] = []
        """The tokens that the grammar has refused in the next place."""
        self._suppressed = set(params.suppress_tokens or ())
        self._shortest = (params.min_length or 0) - len(prompt)
        if params.min_new_tokens is not None:
            self._shortest = params.min_new_tokens
        self._biases = list(params.sequence_bias or ())
        for run in params.bad_words_ids or ():
            if len(run) > 1 or run[0] not in stop_ids:
                self._biases.append((run, -math.inf))

    def sample(self, logits: Array) -> int:
        while True:
            ids, probs = self.candidates(logits, self._refused)
            if self.offer(token := int(self._random.choice(ids, p=probs))):
                return token

    def offer(self, token: int) -> bool:
        """Take a drawn token as the answer's next, unless the grammar refuses it."""
        if self.grammar and not self.grammar.accept(token):
            self._refused.append(token)
            return False
        self._refused.clear()
        self.accept(token)
        return True

    def draw(self, vocab_size: int) -> Draw | None:
        """The next token's draw, for a GPU to make. None if it takes parameters that GPUs lack."""
        params = self._params
        cutoffs = {} if self._is_greedy else {name: value for name, value, _ in self._cutoffs()}
        if params.exponential_decay_length_penalty or not cutoffs.keys() <= set(Draw._fields):
            return None
        if "top_k" in cutoffs:
            cutoffs["top_k"] = min(cutoffs["top_k"], vocab_size)
        return Draw(
            temperature=0 if self._is_greedy else self._temperature,
            uniform=self._random.random(dtype=np.float32),
            edits=self._edits(vocab_size),
            allowed=self.grammar.allowed() if self.grammar else None,
            **cutoffs,
        )

    @property
    def _temperature(self) -> float:
        return 1 if self._params.temperature is None else self._params.temperature

    @property
    def _is_greedy(self) -> bool:
        return self._params.do_sample is False or self._temperature <= GREEDY

    def _cutoffs(self) -> Iterator[tuple[str, Any, Callable[..., Array]]]:
        """The cut-offs that apply, in order: each one's name, value and function."""
        for name, (cutoff, neutral) in CUTOFFS.items():
            if (value := getattr(self._params, name)) is not None and value not in neutral:
                yield name, value, cutoff

    def accept(self, token: int) -> None:
        """Count a token as the answer's next."""
        self._tokens.append(token)
        self._generated[token] += 1

    def candidates(self, logits: Array, refused: Collection[int] = ()) -> tuple[Array, Array]:
        """The tokens that may come next, and their probabilities. The `refused` may not."""
        require_finite(logits)
        scores, greedy = logits.astype(np.float64), self._is_greedy
        edits = self._edits(len(scores), refused)
        edited, penalty = scores[edits["token"]] + edits["bias"], edits["repetition_penalty"]
        scores[edits["token"]] = (
            edited * np.where(edited < 0, penalty, 1 / penalty) - edits["penalty"]
        )
        self._hasten_end(scores)
        ids, best = None, scores.argmax()
        if (allowed := self.grammar.allowed() if self.grammar else None) is not None:
            allowed[list(refused)] = False
            if not (greedy and allowed[best] and scores[best] > -math.inf):
                ids, scores = _masked(scores, logits, allowed)
                best = scores.argmax()
        if scores[best] == -math.inf:
            raise InputError("The sampling parameters forbid every token. Forbid fewer.")
        if greedy:
            return np.array([best if ids is None else ids[best]]), np.ones(1)
        ids = np.arange(len(scores)) if ids is None else ids
        probs = _softmax((scores - scores[best]) / self._temperature)
        for _, value, cutoff in self._cutoffs():
            kept = cutoff(probs, value)
            ids, probs = ids[kept], probs[kept] / probs[kept].sum()
        return ids, probs

    def _edits(self, vocab_size: int, refused: Collection[int] = ()) -> Array:
        """The biases and penalties of the tokens that have any. A forbidden one's bias is -inf."""
        params, biases = self._params, defaultdict[int, float](float)
        for (*before, token), bias in self._biases:
            if token < vocab_size and (not before or self._tokens[-len(before) :] == before):
                biases[token] += bias
        forbidden = _known(self._forbidden().union(refused), vocab_size)
        biases.update(dict.fromkeys(forbidden, -math.inf))
        repetition_penalty = params.repetition_penalty or 1
        repeated = _known(set(self._tokens), vocab_size) if repetition_penalty != 1 else []
        counts = self._generated if params.presence_penalty or params.frequency_penalty else {}
        tokens = np.array(sorted({*biases, *repeated, *counts}))
        edits = np.zeros(len(tokens), EDIT)
        edits["token"], edits["repetition_penalty"] = tokens, 1
        edits["bias"][tokens.searchsorted(list(biases))] = list(biases.values())
        edits["repetition_penalty"][tokens.searchsorted(repeated)] = repetition_penalty
        each = (params.frequency_penalty or 0) * np.array(list(counts.values()))
        edits["penalty"][tokens.searchsorted(list(counts))] = (params.presence_penalty or 0) + each
        return edits

    def _hasten_end(self, scores: Array) -> None:
        params = self._params
        if params.exponential_decay_length_penalty:
            start, factor = params.exponential_decay_length_penalty
            # Beyond e^200 the end is certain already, and the power would overflow.
            growth = math.expm1(
                min(math.log(factor) * max(self._generated.total() - start, 0), 200)
            )
            for end in _known(self._stop_ids, len(scores)):
                if math.isfinite(scores[end]):
                    scores[end] += abs(scores[end]) * growth

    def _forbidden(self) -> set[int]:
        params, forbidden = self._params, set(self._suppressed)
        if not self._generated:
            forbidden.update(params.begin_suppress_tokens or ())
        if self._generated.total() < self._shortest:
            forbidden.update(self._stop_ids)
        if 0 < (size := params.no_repeat_ngram_size or 0) <= len(self._tokens):
            runs = sliding_window_view(np.array(self._tokens), size)
            forbidden.update(runs[(runs[:, :-1] == runs[-1, 1:]).all(axis=1), -1].tolist())
        return forbidden
