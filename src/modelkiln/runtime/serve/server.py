"""Starts and stops `kiln serve`."""

import asyncio
import ipaddress
import os
import re
import resource
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from aiohttp import web

from modelkiln.errors import InputError
from modelkiln.runtime.serve.access import Access
from modelkiln.runtime.serve.options import Options
from modelkiln.runtime.serve.routes import Routes
from modelkiln.runtime.serve.supervisor import Supervisor


def _listen(options: Options) -> socket.socket:
    host, port = options.host, options.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise InputError(
            f"Cannot listen on {host} at port {port}: {error}. Choose another --host or --port."
        ) from None
    # Each connection inherits this, so the kernel ends one whose client has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, options.client_timeout * 1000)
    return listener


def _require_key_beyond_loopback(host: str, options: Options) -> None:
    if not (options.api_key or options.no_api_key or ipaddress.ip_address(host).is_loopback):
        raise InputError(
            f"On {host}, anyone who can reach this machine could use the model. Set KILN_API_KEY, "
            "or give --no-api-key if that is meant."
        )


def _allow_many_connections() -> None:
    """Raise the limit of open files, so that idle connections cannot shut out the rest."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _tell_systemd() -> None:
    """Tell systemd that the model answers, which `systemctl restart` waits for."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", re.sub("^@", "\0", address))


def serve(folders: Sequence[Path], options: Options, ready: Callable[[str], object]) -> None:
    """Serve folders until SIGINT or SIGTERM. `ready` gets the API's address once it answers."""
    _allow_many_connections()
    asyncio.run(_run(folders, options, ready))


def _require_own_names(supervisors: Sequence[Supervisor]) -> None:
    first: dict[str, Supervisor] = {}
    for each in supervisors:
        if (name := each.host.offered.name) and first.setdefault(name, each) is not each:
            raise InputError(
                f"{first[name].path} and {each.path} are both {name}, and a request chooses its "
                "model by name. Leave one out."
            )


def _take_signals(supervisors: Sequence[Supervisor]) -> None:
    def stop(number: int) -> None:
        going = [each for each in supervisors if not each.status.now.stop_asked]
        if not going or any(each.status.now.state == "starting" for each in going):
            for each in supervisors:
                each.status.update(state="ended", stop_asked=True, failure=None)
            os._exit(128 + number)  # the runners end with this process
        for each in going:
            each.stop()

    def reload() -> None:
        for each in supervisors:
            each.ask_to_reload()

    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, number)
    if any(each.follows_link for each in supervisors):
        # A loop that closes would give its own handler's signal back its power to kill.
        signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(reload))


async def _supervise(supervisor: Supervisor) -> None:
    await supervisor.run()
    await supervisor.close()


async def _run(folders: Sequence[Path], options: Options, ready: Callable[[str], object]) -> None:
    supervisors = [Supervisor(folder, options, alone=len(folders) == 1) for folder in folders]
    _require_own_names(supervisors)
    _take_signals(supervisors)
    for each in supervisors:
        each.announce()
    access = Access(options.api_key, options.allowed_origins)
    routes = Routes([each.host.offered for each in supervisors], access, options.client_timeout)
    runner = web.AppRunner(
        routes.application(),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=2,
        keepalive_timeout=options.client_timeout,
        auto_decompress=False,
    )
    await runner.setup()
    with ExitStack() as stack:
        tasks: list[asyncio.Task[None]] = []
        try:
            with ExitStack() as noting:
                for each in supervisors:
                    own = each.path.resolve()
                    noting.enter_context(each.status.noting_failure(own, of_the_device=True))
                listener = stack.enter_context(_listen(options))
                host, port = listener.getsockname()[:2]
                _require_key_beyond_loopback(host, options)
            for each in supervisors:
                await each.start()
            await web.SockSite(runner, listener).start()
            for each in supervisors:
                each.status.update(state="serving", failure=None, address=(host, port))
            ready(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            _tell_systemd()
            tasks = [asyncio.create_task(_supervise(each)) for each in supervisors]
            await asyncio.gather(*tasks)
        finally:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # systemd restarts none that it has ended
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for each in supervisors:
                await each.close()
            await runner.cleanup()
