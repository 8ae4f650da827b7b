"""The HTTP side of `kiln serve`."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder

from modelkiln.errors import KilnError
from modelkiln.runtime.serve.access import Access
from modelkiln.runtime.serve.admission import Admission
from modelkiln.runtime.serve.body import BodyReader
from modelkiln.runtime.serve.chat_completions import ChatCompletion
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.metrics import Metrics
from modelkiln.runtime.serve.protocol import Completion, ServedModel, unknown_model
from modelkiln.runtime.serve.replies import Json, Reply
from modelkiln.runtime.serve.text_completions import TextCompletion

_LEAST_BODY, _BODY_A_TOKEN = 10**6, 32
_SHORT_BODY = 2**15
_COMPLETIONS: dict[str, type[Completion]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
}


def _prepare(path: str, body: bytes, served: ServedModel) -> Reply:
    return _COMPLETIONS[path].parse(body).prepare(served)


class Routes:
    def __init__(
        self, admission: Admission, metrics: Metrics, access: Access, timeout: float
    ) -> None:
        self._admission, self._metrics, self._access = admission, metrics, access
        self._bodies = BodyReader(_LEAST_BODY, admission.max_requests, timeout)
        # Long bodies are tokenized one at a time, which bounds memory, and short ones pass them.
        self._short_lane, self._long_lane = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._cards: dict[str, Json] = {}
        self._version = ""

    def describe(self, model: ServedModel) -> None:
        """Say that this is the model that is served, until another has been loaded."""
        self._version = model.version
        self._metrics.set_version(model.version)
        self._bodies.limit = max(_LEAST_BODY, _BODY_A_TOKEN * model.max_model_len)
        card = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "modelkiln",
            "max_model_len": model.max_model_len,
        }
        self._cards = {model.name: card} | {
            name: card | {"id": name, "parent": model.name} for name in model.dialogue.adapters
        }

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._scrape)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name}", self._model)
        for path in _COMPLETIONS:
            app.router.add_post(path, self._complete)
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
                f"{request.method} {request.path}: {raised.reason}. POST to /v1/chat/completions "
                "or /v1/completions, or GET /v1/models."
            )
            error = ApiError(raised.status, message)
        except ConnectionError:  # the client has left
            raise
        except Exception:
            self._metrics.count_error(ApiError(500, ""))
            raise
        self._metrics.count_error(error)
        response = web.json_response(error.body, status=error.status)
        if error.status == 429:
            response.headers["Retry-After"] = "1"
        if error.status == 408:
            response.force_close()
        return response

    async def _health(self, _: web.Request) -> web.Response:
        admission = self._admission
        health = {
            "status": "stopping" if admission.refusal else "ok",
            "version": self._version,
            "reloading": admission.is_holding,
            "requests": admission.in_flight,
        }
        return web.json_response(health, status=503 if admission.refusal else 200)

    async def _scrape(self, request: web.Request) -> web.Response:
        encode, kind = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._metrics.registry), headers={"Content-Type": kind})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(self._cards.values())})

    async def _model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._cards:
            raise unknown_model(name, list(self._cards))
        return web.json_response(self._cards[name])

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        self._admission.require_capacity()
        body = await self._bodies.read(http)  # a client that is slow to send holds no place
        arrived = time.monotonic()
        async with self._admission.admit(len(body)) as worker:
            lane = self._short_lane if len(body) <= _SHORT_BODY else self._long_lane
            reply = await asyncio.wrap_future(lane.submit(_prepare, http.path, body, worker.served))
            with worker.submit(reply.requests) as outputs:
                return await reply.send(http, self._metrics.observed(reply, outputs, arrived))
