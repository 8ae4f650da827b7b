"""What the server counts, for /metrics and for its device's reports. None of it is users' text."""

import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from modelkiln.runtime.engine.request import FinishReason, RequestOutput
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.serve.admission import Admission
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.replies import Reply
from modelkiln.store.reports import RECENT_REQUESTS, ServerFigures

_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5)] + [1000]
"""The histograms' buckets, from a token on a GPU to a wait for a reload."""


class _Answered(NamedTuple):
    failed: bool
    gaps: int = 0
    """How many of its tokens followed another, and the seconds that those took."""
    seconds: float = 0


class Metrics:
    """The names that begin with `vllm:` mean what they do in vLLM."""

    def __init__(self, name: str, admission: Admission) -> None:
        self.registry, self._name, self._admission = CollectorRegistry(), name, admission
        self._version: str | None = None
        self._recent = deque[_Answered](maxlen=RECENT_REQUESTS)
        self._info = Info("kiln:model", "The version that is served.", registry=self.registry)
        self._first_token = self._histogram("time_to_first_token", "From a request to its start.")
        self._between_tokens = self._histogram("inter_token_latency", "From token to token.")
        self._whole = self._histogram("e2e_request_latency", "From a request to its last token.")
        self._prompt = self._counter("vllm:prompt_tokens", "Tokens of prompts.").labels(name)
        self._generated = self._counter("vllm:generation_tokens", "Tokens made.").labels(name)
        self._queries = self._counter("vllm:prefix_cache_queries", "Tokens sought.").labels(name)
        self._hits = self._counter("vllm:prefix_cache_hits", "Tokens found.").labels(name)
        self._drafted, self._accepted = (
            self._counter(f"vllm:spec_decode_num_{kind}_tokens", meaning).labels(name)
            for kind, meaning in (("draft", "Tokens guessed."), ("accepted", "Right guesses."))
        )
        self._finished = self._counter("vllm:request_success", "Answers.", "finished_reason")
        self._errors = self._counter("kiln:request_errors", "Errors, in streams too.", "status")
        self._reloads = self._counter("kiln:reloads", "Reloads that have ended.", "result")
        self._crashes = self._counter("kiln:runner_crashes", "Crashes of the model.").labels(name)
        for counter, values in {
            self._finished: get_args(FinishReason),
            self._errors: (400, 429, 500),
            self._reloads: ("ok", "failed"),
        }.items():
            for value in values:  # so that Prometheus sees the first of each as a rise
                counter.labels(name, value)
        for metric, meaning, read in (
            ("num_requests_running", "Answers in the batch.", self._running),
            ("num_requests_waiting", "Answers that wait, for a reload too.", self._waiting),
            ("kv_cache_usage_perc", "The batch's share of the KV cache, of 1.", self._cache_usage),
        ):
            gauge = Gauge(f"vllm:{metric}", meaning, ["model_name"], registry=self.registry)
            gauge.labels(name).set_function(read)

    def _counter(self, metric: str, meaning: str, *labels: str) -> Counter:
        return Counter(metric, meaning, ["model_name", *labels], registry=self.registry)

    def _histogram(self, metric: str, meaning: str) -> Histogram:
        name, registry = f"vllm:{metric}_seconds", self.registry
        made = Histogram(name, meaning, ["model_name"], registry=registry, buckets=_SECONDS)
        return made.labels(self._name)

    def _running(self) -> int:
        worker = self._admission.worker
        return len(worker.engine.running) if worker else 0

    def _waiting(self) -> int:
        worker = self._admission.worker
        queued = len(worker.engine.requests) - self._running() if worker else 0
        return self._admission.held + max(queued, 0)

    def _cache_usage(self) -> float:
        engine = self._admission.worker and self._admission.worker.engine
        if not isinstance(engine, Engine):
            return 0
        return sum(request.computed for request in engine.running) / engine.model.capacity

    def set_version(self, version: str) -> None:
        """Name the version that is served. Another than before starts its `figures` afresh."""
        if version != self._version:
            self._version = version
            self._recent.clear()
            self._info.info({"model_name": self._name, "version": version})

    def count_reload(self, *, failed: bool) -> None:
        self._reloads.labels(self._name, "failed" if failed else "ok").inc()

    def count_crash(self) -> None:
        self._crashes.inc()

    def count_error(self, error: ApiError) -> None:
        """Count an error. Only a 500 is the server's own fault, and so a failed request."""
        self._errors.labels(self._name, error.status).inc()
        if error.status == 500:
            self._recent.append(_Answered(failed=True))

    async def observed(
        self, reply: Reply, outputs: AsyncIterator[RequestOutput], arrived: float
    ) -> AsyncIterator[RequestOutput]:
        """Pass a reply's outputs on, and count and time them. `arrived` is by `time.monotonic`."""
        unstarted, last = set(reply.requests[:: reply.n]), dict[int, float]()
        gaps, seconds = 0, 0.0
        try:
            async for output in outputs:
                request, now = output.request, time.monotonic()
                if request in unstarted:
                    unstarted.remove(request)
                    self._prompt.inc(len(request.prompt))
                    self._queries.inc(len(request.prompt))
                    self._hits.inc(request.cached_tokens)
                if request.id in last:
                    self._between_tokens.observe(gap := now - last[request.id])
                    gaps, seconds = gaps + 1, seconds + gap
                else:
                    self._first_token.observe(now - arrived)
                last[request.id] = now
                if request.generated:
                    self._generated.inc()
                if output.finish_reason:
                    self._finished.labels(self._name, output.finish_reason).inc()
                    self._drafted.inc(request.drafted_tokens)
                    self._accepted.inc(request.accepted_tokens)
                    self._whole.observe(now - arrived)
                yield output
        except ApiError as error:
            if reply.stream:  # whose errors never reach the routes, where the others are counted
                self.count_error(error)
            raise
        self._recent.append(_Answered(False, gaps, seconds))

    def count_pooled(self, tokens: int, arrived: float) -> None:
        """Count an embedder's or a reranker's request that has been answered."""
        self._prompt.inc(tokens)
        self._finished.labels(self._name, "stop").inc()
        self._whole.observe(time.monotonic() - arrived)
        self._recent.append(_Answered(failed=False))

    def figures(self) -> ServerFigures:
        gaps, seconds = sum(a.gaps for a in self._recent), sum(a.seconds for a in self._recent)
        return ServerFigures(
            requests=len(self._recent),
            failed_requests=sum(answered.failed for answered in self._recent),
            tokens_per_second=round(gaps / seconds, 1) if seconds else None,
        )


class Together(Collector):
    """The metrics of several models, with each family once."""

    def __init__(self, each: Iterable[Metrics]) -> None:
        self._each = list(each)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for family in (own for metrics in self._each for own in metrics.registry.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return families.values()
