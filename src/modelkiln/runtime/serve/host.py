"""One of a server's models: the version that is loaded, and the queue that outlasts it."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelkiln.client.verify import find_receipt
from modelkiln.runtime.engine.runner import Runner
from modelkiln.runtime.folder import Checked, check_folder
from modelkiln.runtime.serve.catalog import Offered
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.loading import load
from modelkiln.runtime.serve.options import Options
from modelkiln.runtime.serve.worker import Worker


class ModelHost:
    def __init__(self, folder: Path, options: Options, on_crash: Callable[[], object]) -> None:
        self._options, self._on_crash = options, on_crash
        receipt = find_receipt(folder)  # a folder with none is refused by `check`
        self.offered = Offered(receipt.name if receipt else "", options.batch + options.queue)
        self.admission, self.metrics = self.offered.admission, self.offered.metrics
        self._loader = ThreadPoolExecutor(1)  # a runner ends with the thread that started it
        self._running: tuple[Runner, Worker, asyncio.Task[None]] | None = None

    @property
    def is_loaded(self) -> bool:
        return self._running is not None

    async def check(self, folder: Path) -> Checked:
        wanted = self._options.target, self._options.public_key
        return await asyncio.wrap_future(self._loader.submit(check_folder, folder, *wanted))

    async def load(self, folder: Path, checked: Checked, *, test: bool) -> float | None:
        """Load a folder, and give it the requests that wait. Returns its self-test's speed."""
        loading = self._loader.submit(load, folder, checked, self._options, test=test)
        loaded = await asyncio.wrap_future(loading)
        worker = self.admission.worker = Worker(loaded.served, loaded.engine)
        task = asyncio.create_task(worker.run())
        task.add_done_callback(self._hold_after_a_crash)
        self._running = loaded.runner, worker, task
        self.offered.describe(loaded.served)
        self.admission.release()
        return loaded.tested_speed

    def _hold_after_a_crash(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and task.exception():
            self.admission.hold()
            self._on_crash()

    def crash(self) -> BaseException | None:
        """Why the loaded model can answer no more, if it cannot."""
        if not self._running:
            return None
        runner, worker, task = self._running
        if task.done():
            return task.exception()
        return None if worker.engine.requests else runner.crash()  # else the worker will find it

    async def unload(self, error: ApiError) -> None:
        """Hold new requests, fail with `error` any that still run, and free the model's memory."""
        self.admission.hold()
        if self._running:
            await _end(*self._running, error)
            self._running = self.admission.worker = None
            gc.collect()  # a tokenizer can take hundreds of megabytes


async def _end(runner: Runner, worker: Worker, task: "asyncio.Task[None]", error: ApiError) -> None:
    worker.fail(error)
    task.cancel()
    runner.kill()
    await asyncio.wait([task])
    await asyncio.to_thread(runner.close)
