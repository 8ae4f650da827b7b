"""Answers several requests at once, a step at a time.

Where a request's prompt is cut into steps depends on nothing but its tokens, and a draft is
verified as it would be decoded. So its arithmetic, and its answer, are those that it has alone.
"""

import time
from collections.abc import Collection, Generator, Iterator

from modelkiln.runtime.engine.model import CPU_CHUNK, Model
from modelkiln.runtime.engine.prefix_cache import PrefixCache, prefixes_of
from modelkiln.runtime.engine.request import Request, RequestOutput, require_room
from modelkiln.runtime.engine.speculation import Speculator
from modelkiln.runtime.engine.step import Batch, Step, rows_of

_PREFILLED_A_DECODE = 16
"""How many tokens of prompts are prefilled for each step that running answers get."""
_MOST_ROWS = 64
"""The most rows of logits that a prefill gives, which is also the chunk of a scored prompt."""
_MOST_CPU_DECODES = 31
"""From 32 sequences with one prefix, TVM's KV cache decodes by other arithmetic."""


class Engine:
    """Continuous batching. Requests may be added and aborted while another thread is in `step`."""

    def __init__(
        self,
        model: Model,
        stop_ids: Collection[int],
        *,
        prefix_caching: bool = True,
        speculation: bool = True,
    ) -> None:
        self.model, self._stop_ids = model, stop_ids
        self.requests: list[Request] = []
        self.running: list[Request] = []
        """The requests that have a place in the batch. The others wait."""
        self._cache = PrefixCache(model, enabled=prefix_caching)
        self._speculator = Speculator(model) if speculation and model.verifies else None
        self._decodes_owed = 0
        self._passed_over: Request | None = None

    def add(self, request: Request) -> None:
        require_room(request.prompt, self.model.max_model_len)
        chunk = min(self.model.chunk, _MOST_ROWS if request.scores_prompt else CPU_CHUNK)
        request.prefixes = prefixes_of(
            request.prompt, chunk, self._stop_ids, request.adapter, request.tiles
        )
        self._cache.choose_checkpoints(request, self._stop_ids)
        self.requests.append(request)

    def _remove(self, request: Request) -> None:
        self._cache.release(request)
        self.requests.remove(request)
        self.running = [other for other in self.running if other is not request]

    def _preempt(self, request: Request) -> None:
        if request.computed:
            self.model.remove_sequence(request.id)
        request.computed = 0
        if not request.generated:
            request.cached_tokens = 0

    def _schedule(self) -> None:
        """Run the oldest requests that fit. The others are preempted, and recomputed later."""
        running: list[Request] = []
        room = self.model.capacity  # shared pages count each time, as they do in TVM's page table
        for request in list(self.requests):
            if request.aborted:
                self._remove(request)
            elif len(running) < self.model.sequences and request.length <= room:
                running.append(request)
                room -= request.length
            else:
                self._preempt(request)
        self.running = running
        for request in running:
            self._cache.reuse(request, running)

    def step(self) -> list[RequestOutput]:
        """Tokens for each request that is answering, and at times a chunk of others' prompts."""
        self._schedule()
        due = {request: self._next_tokens(request) for request in self.running}
        decodes = {r: tokens for r, tokens in due.items() if len(tokens) == 1 and not r.next_tile}
        prefills: Batch = {}
        if decodes and self._decodes_owed:
            self._decodes_owed -= 1
        elif prompts := {request: due[request] for request in due if request not in decodes}:
            prefills = self._next_chunk(prompts)
            self._decodes_owed = sum(map(len, prefills.values())) // _PREFILLED_A_DECODE
        return [*self._run("batch_prefill", prefills, {}), *self._decode(decodes)]

    def _next_tokens(self, request: Request) -> list[int]:
        """A GPU rounds by the size of a step anyway, so it takes all that its library allows."""
        longest = self.model.gpu and not request.scores_prompt
        return request.next_tokens(self.model.chunk if longest else None)

    def _next_chunk(self, prompts: Batch) -> Batch:
        """The next prefill batch: least left first, but the oldest never misses two in a row."""
        oldest, room, rows = next(iter(prompts)), self.model.chunk, _MOST_ROWS
        chosen: Batch = {}
        order = sorted(
            prompts, key=lambda r: (r is not self._passed_over, len(r.prompt) - r.computed)
        )
        for request in order:
            tokens = prompts[request]
            if request.next_tile:
                chosen = chosen or {request: tokens}
                break
            if len(tokens) <= room and rows_of(request, tokens) <= rows:
                chosen[request] = tokens
                room -= len(tokens)
                rows -= rows_of(request, tokens)
        self._passed_over = None if oldest in chosen else oldest
        return chosen

    def _decode(self, decodes: Batch) -> Iterator[RequestOutput]:
        most = self.model.sequences if self.model.gpu else _MOST_CPU_DECODES
        for first in range(0, len(decodes), most):
            batch = dict(list(decodes.items())[first : first + most])
            drafts = self._speculator.drafts(list(batch), self.running) if self._speculator else {}
            plain = "decode" if len(batch) == 1 else "batch_decode"  # the first is faster on a GPU
            start = time.perf_counter()
            outputs = self._run("verify" if drafts else plain, batch, drafts)
            if self._speculator:
                drafted = sum(map(len, drafts.values()))
                self._speculator.record(len(batch), drafted, time.perf_counter() - start)
            yield from outputs

    def _run(self, function: str, batch: Batch, drafts: Batch) -> list[RequestOutput]:
        if not batch:
            return []
        self._cache.make_room({r: [*tokens, *drafts.get(r, ())] for r, tokens in batch.items()})
        gained = Step(self.model, function, batch, drafts, self._stop_ids).outputs()
        for request, outputs in gained.items():
            drafted, accepted = len(drafts.get(request, ())), len(outputs[1:])
            request.drafted_tokens += drafted
            request.accepted_tokens += accepted
            if accepted < drafted:
                self.model.pop_tokens(request.id, drafted - accepted)
            self._cache.advance(request, len(batch[request]) + accepted)
            if outputs and outputs[-1].error:
                self._preempt(request)  # so that nothing of it is kept
            if outputs and (outputs[-1].finish_reason or outputs[-1].error):
                self._remove(request)
        return [output for outputs in gained.values() for output in outputs]

    def generate(self, request: Request) -> Generator[RequestOutput, None, None]:
        """Stream the answer to an engine's only request."""
        self.add(request)
        try:
            while request in self.requests:
                for output in self.step():
                    if output.error:
                        raise output.error
                    yield output
        finally:
            request.aborted = True
