"""The HTTP side of `kiln serve`."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder

from modelkiln.errors import KilnError
from modelkiln.runtime.pooling.scheduler import PoolingRequest
from modelkiln.runtime.serve.access import Access
from modelkiln.runtime.serve.body import BodyReader
from modelkiln.runtime.serve.catalog import LEAST_BODY, Offered, choose
from modelkiln.runtime.serve.chat_completions import ChatCompletion
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.metrics import Together
from modelkiln.runtime.serve.pooling import Embeddings, PoolingBody, Rerank, ServedEncoder
from modelkiln.runtime.serve.protocol import Completion, ServedModel, unknown_model
from modelkiln.runtime.serve.replies import Json, Reply
from modelkiln.runtime.serve.text_completions import TextCompletion
from modelkiln.targets import task_in_words

_SHORT_BODY = 2**15
_MODEL = web.RequestKey("model", Offered)
_COMPLETIONS: dict[str, type[Completion]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
}
_PATHS = {"chat": "/v1/chat/completions", "embedding": "/v1/embeddings", "rerank": "/v1/rerank"}
_TASKS = dict.fromkeys(_COMPLETIONS, "chat") | {path: task for task, path in _PATHS.items()}


def _wrong_kind(name: str, task: str) -> ApiError:
    message = f"{name} is {task_in_words(task)}. POST to {_PATHS[task]}, or name another model."
    return ApiError(400, message, "invalid_value", "model")


def _prepare(path: str, body: bytes, served: ServedModel) -> Reply:
    if path not in _COMPLETIONS:
        raise _wrong_kind(served.name, "chat")
    return _COMPLETIONS[path].parse(body).prepare(served)


def _prepare_pooled(
    path: str, body: bytes, served: ServedEncoder
) -> tuple[PoolingBody, PoolingRequest]:
    if _TASKS[path] not in (served.form.task, "rerank"):  # an embedder ranks by similarity
        raise _wrong_kind(served.name, served.form.task)
    asked = Rerank.parse(body) if _TASKS[path] == "rerank" else Embeddings.parse(body)
    return asked, asked.prepare(served)


class Routes:
    def __init__(self, models: Sequence[Offered], access: Access, timeout: float) -> None:
        self._all, self._access = models, access
        self._bodies = BodyReader(LEAST_BODY, models[0].admission.max_requests, timeout)
        # Long bodies are tokenized one at a time, which bounds memory, and short ones pass them.
        self._short_lane, self._long_lane = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    @property
    def _offered(self) -> Sequence[Offered]:
        """The models, less any that has stopped while others go on."""
        return [model for model in self._all if not model.admission.refusal] or self._all

    @property
    def _cards(self) -> dict[str, Json]:
        return {name: card for model in self._offered for name, card in model.cards.items()}

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._scrape)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name}", self._model)
        for path in _TASKS:
            app.router.add_post(path, self._answer)
        self._access.add_cors(app)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._access.require(request)
            return await handler(request)
        except ApiError as raised:
            error = raised
        except KilnError as raised:
            error = ApiError(500, str(raised))
        except web.HTTPClientError as raised:
            message = (
                f"{request.method} {request.path}: {raised.reason}. POST to "
                f"{', '.join(_TASKS)}, or GET /v1/models."
            )
            error = ApiError(raised.status, message)
        except ConnectionError:  # the client has left
            raise
        except Exception:
            request.get(_MODEL, self._all[0]).metrics.count_error(ApiError(500, ""))
            raise
        request.get(_MODEL, self._all[0]).metrics.count_error(error)
        response = web.json_response(error.body, status=error.status)
        if error.status == 429:
            response.headers["Retry-After"] = "1"
        if error.status == 408:
            response.force_close()
        return response

    async def _health(self, _: web.Request) -> web.Response:
        models = self._offered
        stopping = all(model.admission.refusal for model in models)
        health: Json = {
            "status": "stopping" if stopping else "ok",
            "version": models[0].version,
            "reloading": any(model.admission.is_holding for model in models),
            "requests": sum(model.admission.in_flight for model in models),
        }
        if self._all[1:]:
            health["versions"] = {model.name: model.version for model in models}
        return web.json_response(health, status=503 if stopping else 200)

    async def _scrape(self, request: web.Request) -> web.Response:
        encode, kind = choose_encoder(request.headers.get("Accept", ""))
        together = Together(model.metrics for model in self._all)
        return web.Response(body=encode(together), headers={"Content-Type": kind})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(self._cards.values())})

    async def _model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._cards:
            raise unknown_model(name, list(self._cards))
        return web.json_response(self._cards[name])

    async def _answer(self, http: web.Request) -> web.StreamResponse:
        (model, *others), path = self._all, http.path
        if not others:
            model.admission.require_capacity()
        self._bodies.limit = max(each.body_limit for each in self._all)
        body = await self._bodies.read(http)  # a client that is slow to send holds no place
        arrived, loop = time.monotonic(), asyncio.get_running_loop()
        lane = self._short_lane if len(body) <= _SHORT_BODY else self._long_lane
        if others:
            model = await asyncio.to_thread(choose, self._offered, body, _TASKS[path])
        http[_MODEL] = model
        async with model.admission.admit(len(body)) as worker:
            if isinstance(served := worker.served, ServedModel):
                reply = await loop.run_in_executor(lane, _prepare, path, body, served)
                with worker.submit(reply.requests) as outputs:
                    return await reply.send(http, model.metrics.observed(reply, outputs, arrived))
            asked, request = await loop.run_in_executor(lane, _prepare_pooled, path, body, served)
            with worker.submit([request]) as outputs:
                async for _ in outputs:
                    model.metrics.count_pooled(request.tokens, arrived)
            return web.json_response(text=await asyncio.to_thread(asked.reply, served, request))
