"""Answers several requests at once, a step at a time.

Where a request's tokens are cut into steps depends on nothing but their positions. So its
arithmetic, and its answer, are those that it would have alone.
"""

import itertools
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError, InputError
from modelkiln.runtime.answer import Answer
from modelkiln.runtime.model import Model
from modelkiln.runtime.sampling import Sampler

Ending = Literal["stop", "length"]


class PromptLengthError(InputError):
    """A prompt is empty, or leaves no room for an answer."""


def require_room(prompt: list[int], longest: int) -> None:
    if not 0 < len(prompt) < longest:
        raise PromptLengthError(
            f"The prompt has {len(prompt)} tokens, and this model takes 1 to {longest - 1}. "
            "Change its length."
        )


@dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int | None
    sampler: Sampler
    answer: Answer
    made: list[int] = field(default_factory=list)
    dropped: bool = False
    """Set it, and the next step frees the request's place and memory."""
    number: int = field(default_factory=itertools.count().__next__)
    fed: int = 0
    """How many of its tokens are in the KV cache."""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.made)

    def next_tokens(self, chunk: int) -> list[int]:
        return self.prompt[self.fed : self.fed + chunk] or [self.made[self.fed - len(self.prompt)]]


@dataclass(frozen=True)
class Piece:
    """Some of an answer. The last one has an ending or an error."""

    request: Request
    text: str = ""
    ending: Ending | None = None
    error: CheckError | None = None


class Engine:
    """Requests may be added and dropped while another thread is in `step`."""

    def __init__(self, model: Model, stop_ids: Collection[int]) -> None:
        self.model, self._stop_ids = model, stop_ids
        self.requests: list[Request] = []

    def add(self, request: Request) -> None:
        require_room(request.prompt, self.model.longest)
        self.requests.append(request)

    def _remove(self, request: Request) -> None:
        self.model.forget(request.number)
        self.requests.remove(request)

    def _running(self) -> list[Request]:
        """The oldest that fit. One that they outgrow gives up its cache, and is replayed later."""
        running: list[Request] = []
        used = 0
        for request in list(self.requests):
            if request.dropped:
                self._remove(request)
                continue
            used += request.length
            if len(running) < self.model.sequences and used <= self.model.capacity:
                running.append(request)
            else:
                self.model.forget(request.number)
                request.fed = 0
        return running

    def step(self) -> list[Piece]:
        """A token for each request that is answering, and up to a chunk of the others' prompts."""
        prefills: dict[Request, list[int]] = {}
        decodes: dict[Request, list[int]] = {}
        for request in self._running():
            tokens = request.next_tokens(self.model.chunk)
            if len(tokens) == 1:
                decodes[request] = tokens
            elif len(tokens) + sum(map(len, prefills.values())) <= self.model.chunk:
                prefills[request] = tokens
        decoding = "decode" if len(decodes) == 1 else "batch_decode"  # the first is faster on a GPU
        return [*self._run("batch_prefill", prefills), *self._run(decoding, decodes)]

    def _run(self, function: str, batch: dict[Request, list[int]]) -> Iterator[Piece]:
        if not batch:
            return
        logits = self.model.step(function, {r.number: tokens for r, tokens in batch.items()})
        for (request, tokens), row in zip(batch.items(), logits, strict=True):
            request.fed += len(tokens)
            if request.fed == request.length:
                piece = self._advance(request, row)
                if piece.ending or piece.error:
                    self._remove(request)
                yield piece

    def _advance(self, request: Request, logits: Array) -> Piece:
        try:
            token = request.sampler.pick(logits[: self.model.metadata["active_vocab_size"]])
        except CheckError as error:
            return Piece(request, error=error)
        request.made.append(token)
        answer, is_stop = request.answer, token in self._stop_ids
        text = "" if is_stop else answer.add(token)
        if is_stop or answer.stopped:
            return Piece(request, text + answer.rest(), "stop")
        if len(request.made) == request.limit or request.length == self.model.longest:
            return Piece(request, text + answer.rest(), "length")
        return Piece(request, text)

    def alone(self, request: Request) -> Generator[str, None, None]:
        """The answer to an engine's only request."""
        self.add(request)
        try:
            while request in self.requests:
                for piece in self.step():
                    if piece.error:
                        raise piece.error
                    yield piece.text
        finally:
            request.dropped = True
