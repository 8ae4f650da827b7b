"""Decides which folder a server has loaded: at its start, on a reload, and after a crash.

One model ends before the next is loaded, so memory never holds two, and requests wait in between.
"""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

from modelkiln.client.sync.slot import is_current_link
from modelkiln.errors import KilnError
from modelkiln.runtime.folder import Checked
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.host import ModelHost
from modelkiln.runtime.serve.options import Options
from modelkiln.runtime.serve.status import StatusKeeper, load_failure

log = logging.getLogger(__name__)
_TICK = 1
"""The seconds between looks at an idle model, and between updates of the status's figures."""


def _stopping() -> ApiError:
    return ApiError(503, "The server is stopping. Try again later.", "stopping")


class Supervisor:
    """Looks after one of a server's models."""

    def __init__(self, path: Path, options: Options, *, alone: bool) -> None:
        """Among other models, a reload passes over one whose link has not moved."""
        self.path, self._drain_timeout, self._alone = path, options.drain_timeout, alone
        self.follows_link, self._folder = is_current_link(path), path
        self._wake, self._reload_asked = asyncio.Event(), False
        self.host = ModelHost(path, options, self._wake.set)

    def announce(self) -> None:
        """Write the server's status. Whoever reads that may signal at once."""
        self.status = StatusKeeper(self.path.parent if self.follows_link else None)
        self.status.begin("starting")
        self._ticking = asyncio.create_task(self._update_figures())

    def ask_to_reload(self) -> None:
        self._reload_asked = self.follows_link
        self._wake.set()

    def stop(self) -> None:
        if count := self.host.admission.in_flight:
            log.info("Stopping once %d requests have ended. A second signal ends them.", count)
        self.host.admission.refusal = _stopping()
        self.status.update(stop_asked=True)
        self._wake.set()

    async def _update_figures(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self.status.update(figures=self.host.metrics.figures())

    async def _load(self, folder: Path, checked: Checked) -> None:
        speed = await self.host.load(folder, checked, test=self.follows_link)
        self._folder = folder
        self.status.update(
            folder=folder.name,
            version=checked.record.version,
            tested_speed=speed,
            figures=self.host.metrics.figures(),
        )

    async def start(self) -> None:
        """Load the first model. A link is resolved once, since `kiln sync` may move it."""
        path = self.path
        folder = path.resolve() if path.is_symlink() and path.exists() else path
        with self.status.noting_failure(folder):
            await self._load(folder, await self.host.check(folder))

    async def run(self) -> None:
        """Serve until the server is asked to stop, and its requests have ended."""
        while not self.status.now.stop_asked:
            if crash := self.host.crash():
                await self._recover(crash)
            elif self._reload_asked:
                await self._reload()
            else:
                self._wake.clear()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), _TICK)
        self.host.admission.release()
        await self.host.admission.drain(self._drain_timeout)

    async def close(self) -> None:
        """End the model, and tell every client that is left."""
        self.host.admission.refusal = _stopping()
        await self.host.unload(_stopping())
        self.host.admission.release()
        self._ticking.cancel()
        self.status.update(state="ended", figures=self.host.metrics.figures())

    async def _reload(self) -> None:
        self._reload_asked = False
        self.status.begin("reloading")
        if not os.path.lexists(self.path):
            log.info("%s is gone, so there is nothing left to serve.", self.path)
            self.stop()
            return
        folder, failure = self.path.resolve(), None
        if folder == self._folder and not self._alone:
            self.status.update(state="serving", failure=None)
            return
        try:
            await self._replace_with(folder)
        except Exception as error:
            _log_failure(f"{folder} cannot be served.", error)
            failure = load_failure(folder, error)
        if not self.host.is_loaded:
            self.status.update(failure=failure)
            await self._go_back(folder)
        self.host.metrics.count_reload(failed=bool(failure))
        self.status.update(state="serving", failure=failure)

    async def _replace_with(self, folder: Path) -> None:
        checked = await self.host.check(folder)  # while the old model still takes requests
        self.host.admission.hold()
        await self.host.admission.drain(self._drain_timeout)
        message = "The model was replaced, and this answer outlasted --drain-timeout. Ask again."
        await self.host.unload(ApiError(503, message, "drain_timeout"))
        await self._load(folder, checked)

    async def _go_back(self, failed: Path) -> None:
        """Load the last folder again. If it is whole and yet fails, the device is at fault."""
        log.info("Going back to %s.", self._folder)
        checked = await self.host.check(self._folder)
        with self.status.noting_failure(failed, of_the_device=True):
            try:
                await self._load(self._folder, checked)
            except KilnError as error:
                raise KilnError(f"The last good version fails here too. {error}") from error

    async def _recover(self, crash: BaseException) -> None:
        _log_failure("The model failed, and is loaded again.", crash)
        self.host.metrics.count_crash()
        self.status.update(state="reloading")
        await self.host.unload(ApiError(500, f"The model failed. {crash}"))
        with self.status.noting_failure(self._folder):
            await self._load(self._folder, await self.host.check(self._folder))
        self.status.update(state="serving")


def _log_failure(what: str, error: BaseException) -> None:
    """Log an error, with its traceback if it was not raised on purpose."""
    unforeseen = None if isinstance(error, KilnError | OSError) else error
    log.error("error: %s %s", what, error, exc_info=unforeseen)
