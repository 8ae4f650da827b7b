"""The HTTP side of `kiln serve`."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from modelkiln._util.text import size
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.runtime.engine import Piece, PromptLengthError
from modelkiln.runtime.serve.protocol import (
    ApiError,
    ChatCompletion,
    Completion,
    Reply,
    TextCompletion,
)
from modelkiln.runtime.serve.worker import Worker

_LEAST_BODY, _BODY_A_TOKEN = 10**6, 32


async def _pieces(mailbox: "asyncio.Queue[Piece | ApiError]") -> AsyncIterator[Piece]:
    while True:
        piece = await mailbox.get()
        if isinstance(piece, ApiError):
            raise piece
        if piece.error:
            raise ApiError(500, str(piece.error))
        yield piece
        if piece.ending:
            return


class Routes:
    def __init__(self, name: str, dialogue: Dialogue, worker: Worker, api_key: str | None) -> None:
        self._name, self._dialogue, self._worker, self._key = name, dialogue, worker, api_key
        longest = worker.engine.model.longest
        self._body_limit = max(_LEAST_BODY, _BODY_A_TOKEN * longest)
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "modelkiln",
            "max_model_len": longest,
        }

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=self._body_limit + 1)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name}", self._model)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._text)
        return app

    def _require_key(self, request: web.Request) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if self._key and request.path != "/health":
            keys = (key.encode(errors="surrogateescape") for key in (given.strip(), self._key))
            if not (secrets.compare_digest(*keys) and scheme.lower() == "bearer"):
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                raise ApiError(401, message, "invalid_api_key")

    def _too_large(self) -> ApiError:
        message = f"The body is over {size(self._body_limit)}. Send less."
        return ApiError(413, message, "request_too_large")

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._require_key(request)
            if (request.content_length or 0) > self._body_limit:
                raise self._too_large()
            return await handler(request)
        except ApiError as raised:
            error = raised
        except web.HTTPRequestEntityTooLarge:
            error = self._too_large()
        except web.HTTPClientError as raised:
            message = (
                f"{request.method} {request.path}: {raised.reason}. POST to /v1/chat/completions "
                "or /v1/completions, or GET /v1/models."
            )
            error = ApiError(raised.status, message)
        headers = {"Retry-After": "1"} if error.status == 429 else None
        return web.json_response(error.body, status=error.status, headers=headers)

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "requests": len(self._worker.engine.requests)})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._card]})

    async def _model(self, request: web.Request) -> web.Response:
        if request.match_info["name"] != self._name:
            raise ApiError(404, f"This server has only {self._name}.", "model_not_found", "model")
        return web.json_response(self._card)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._complete(request, ChatCompletion)

    async def _text(self, request: web.Request) -> web.StreamResponse:
        return await self._complete(request, TextCompletion)

    async def _complete(self, http: web.Request, kind: type[Completion]) -> web.StreamResponse:
        self._worker.require_place()
        asked = kind.parse(await http.read())
        request = await asyncio.to_thread(asked.request, self._dialogue)
        reply = Reply(asked, request, self._name)
        try:
            with self._worker.answering(request) as mailbox:
                if asked.stream:
                    return await _stream(http, asked, reply, _pieces(mailbox))
                pieces = [piece async for piece in _pieces(mailbox)]
        except PromptLengthError as error:
            code = "context_length_exceeded" if request.prompt else "invalid_value"
            raise ApiError(400, str(error), code, asked.prompt_key) from None
        whole = reply.text("".join(piece.text for piece in pieces), pieces[-1].ending)
        return web.json_response(reply.usage() | whole)


async def _stream(
    http: web.Request, asked: Completion, reply: Reply, pieces: AsyncIterator[Piece]
) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers | {"X-Accel-Buffering": "no"})

    async def send(event: object) -> None:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    with suppress(ConnectionError):
        await response.prepare(http)
        try:
            async for piece in pieces:
                if piece.text:
                    await send(reply.text(piece.text, None))
                if piece.ending:
                    await send(reply.text("", piece.ending))
        except ApiError as error:
            await send(error.body)
        else:
            if asked.stream_options and asked.stream_options.include_usage:
                await send(reply.usage())
        await response.write_eof(b"data: [DONE]\n\n")
    return response
