"""Runs one batch through the model, and turns its logits into the requests' next tokens."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from modelkiln._util.tensors import Array
from modelkiln.errors import InputError
from modelkiln.runtime.engine.logprobs import logprob_of
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.request import Request, RequestOutput

Batch = dict[Request, list[int]]


def rows_of(request: Request, tokens: Sequence[int]) -> int:
    """How many rows of logits a request needs of a step with these tokens, and no draft."""
    return len(tokens) if request.scores_prompt else 1


class Step:
    """A step that has been run. On a GPU its logits stay there, unless a request needs them."""

    def __init__(
        self,
        model: Model,
        function: str,
        batch: Batch,
        drafts: Mapping[Request, list[int]],
        stop_ids: Collection[int],
    ) -> None:
        self._model, self._batch, self._drafts, self._stop_ids = model, batch, drafts, stop_ids
        tokens = {r.id: [*own, *drafts.get(r, ())] for r, own in batch.items()}
        scored = [request.id for request in batch if request.scores_prompt]
        arguments = function, tokens, scored, {request.id: request.adapter for request in batch}
        self._copied: Array | None = None
        if tile := (only := next(iter(batch))).next_tile:
            model.forward_tile(only.id, tile.pixels())
        elif model.samples:
            model.forward(*arguments)
        else:
            self._copied = model.step(*arguments)
        self._rows, first = dict[Request, range](), 0
        for request, own in batch.items():
            self._rows[request] = range(first, first + rows_of(request, own))
            first = self._rows[request].stop + len(drafts.get(request, ()))

    def _logits(self, rows: range) -> Array:
        if self._copied is None:
            return self._model.logits(rows.start, len(rows))[:, : self._model.vocab_size]
        return self._copied[rows.start : rows.stop, : self._model.vocab_size]

    def outputs(self) -> dict[Request, list[RequestOutput]]:
        """What each answer gains: a token, and one more for each of its draft's that was right."""
        outputs: dict[Request, list[RequestOutput]] = {request: [] for request in self._batch}
        due = {}
        for request, tokens in self._batch.items():
            try:
                self._score_prompt(request)
            except InputError as error:
                outputs[request].append(RequestOutput(request, error=error))
                continue
            if request.computed + len(tokens) == request.length:
                due[request] = self._rows[request][-1]
        while due:
            for output in list(self._sample(due)):
                request = output.request
                outputs[request].append(output)
                guessed = self._drafts.get(request, [])[len(outputs[request]) - 1 :][:1]
                if output.finish_reason or output.error or guessed != request.generated[-1:]:
                    del due[request]
                else:
                    due[request] += 1
        return outputs

    def _sample(self, rows: Mapping[Request, int]) -> Iterator[RequestOutput]:
        """Each request's next token, from its row. The host draws those that a GPU does not."""
        model, draws = self._model, {}
        for request, row in rows.items():
            if model.samples and request.logprobs is None and request.max_tokens != 0:
                with suppress(InputError):  # the host's draw raises it again
                    if draw := request.sampler.draw(model.vocab_size):
                        draws[request] = row, draw
        drawn = dict(zip(draws, model.sample(list(draws.values())), strict=True)) if draws else {}
        limits = self._stop_ids, model.max_model_len
        for request, row in rows.items():
            try:
                if (own := drawn.get(request)) and request.sampler.offer(own.token):
                    yield request.append(own.token, *limits)
                else:
                    yield request.advance(self._logits(range(row, row + 1))[0], *limits)
            except InputError as error:
                yield RequestOutput(request, error=error)

    def _score_prompt(self, request: Request) -> None:
        """Score the prompt's tokens that follow this step's, unless it is a replay."""
        if (scores := request.prompt_logprobs) is None or len(scores) + 1 == len(request.prompt):
            return
        for position, row in enumerate(self._logits(self._rows[request]), request.computed + 1):
            if len(scores) < position < len(request.prompt):
                scores.append(logprob_of(request.prompt[position], row, request.logprobs or 0))
