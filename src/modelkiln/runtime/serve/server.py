"""Starts and stops `kiln serve`."""

import asyncio
import ipaddress
import logging
import os
import re
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from modelkiln.errors import InputError, KilnError
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.runtime.engine import Engine
from modelkiln.runtime.folder import choose_target, open_model, record_of
from modelkiln.runtime.serve.routes import Routes
from modelkiln.runtime.serve.worker import Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    api_key: str | None
    target: str | None
    batch: int
    queue: int
    cache_tokens: int
    threads: int


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise InputError(
            f"Cannot listen on {host} at port {port}: {error}. Choose another --host or --port."
        ) from None


def _tell_systemd() -> None:
    """So that `systemctl restart` ends once the model answers, and fails if it cannot load."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", re.sub("^@", "\0", address))


def serve(folder: Path, options: Options, ready: Callable[[str], object]) -> None:
    """Until SIGINT or SIGTERM. `ready` is given the API's address once it answers."""
    dialogue, target = Dialogue(folder), choose_target(folder, options.target)
    record = record_of(folder)
    name = record.name if record else folder.resolve().name
    with _listen(options.host, options.port) as listener:
        host, port = listener.getsockname()[:2]
        if not options.api_key and not ipaddress.ip_address(host).is_loopback:
            log.warning("Anyone who can reach this machine can use the model. Set KILN_API_KEY.")
        model = open_model(
            folder,
            target,
            threads=options.threads,
            capacity=options.cache_tokens,
            sequences=options.batch,
        )
        log.info("Serving %s on %s, with a context of %d tokens.", name, target, model.longest)
        worker = Worker(Engine(model, dialogue.stop_ids), options.queue)
        app = Routes(name, dialogue, worker, options.api_key).application()
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        try:
            asyncio.run(_run(app, listener, worker, lambda: ready(address)))
        except KilnError as error:
            raise KilnError(f"The model failed. {error} Try `kiln selftest`.") from error


async def _run(
    app: web.Application, listener: socket.socket, worker: Worker, ready: Callable[[], object]
) -> None:
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=2)
    await runner.setup()
    working = asyncio.create_task(worker.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, working.cancel)
    try:
        await web.SockSite(runner, listener).start()
        ready()
        _tell_systemd()
        with suppress(asyncio.CancelledError):
            await working
    finally:
        await runner.cleanup()
