"""A run is failed, and killed, at each of its store operations in turn."""

import itertools
import os
import signal
import threading

import pytest

from modelkiln.backends.native import compiler
from modelkiln.checks import smoke
from modelkiln.client.verify import verify_store
from modelkiln.errors import KilnError, StoreError
from modelkiln.store.index import read_index
from support import open_store, task, write_manifest
from support.delivery import deliver
from support.versions import served

OPERATIONS = ("read", "stream", "write", "commit", "upload", "copy", "scan")
NAME = "tiny-q4f16_1-MLC"


@pytest.fixture
def _compile_and_run_once(monkeypatch):
    """There are hundreds of builds of one model here, so these two real results are remembered."""
    known, real_isolated, real_run = {}, compiler.isolated, smoke.run

    def compile_once(call, what, *more):
        if call.func is not compiler.compile_library:
            return real_isolated(call, what, *more)
        output = call.args[2]
        if "library" not in known:
            real_isolated(call, what)
            known["library"] = output.read_bytes()
        output.write_bytes(known["library"])

    monkeypatch.setattr(compiler, "isolated", compile_once)
    monkeypatch.setattr(
        smoke, "run", lambda *a: known.get("run") or known.setdefault("run", real_run(*a))
    )


def run_until(at, how, path, store):
    """In a child process. Returns whether the run got as far as its `at`th operation."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] != 0
    counter, lock, reached = itertools.count(1), threading.Lock(), []

    def sabotaged(real):
        def operation(*arguments):
            with lock:
                now = next(counter) == at
            if now:
                reached.append(True)
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                real(*arguments)  # it happens, but the caller hears that it failed
                raise StoreError("injected")
            return real(*arguments)

        return operation

    try:
        for name in OPERATIONS:
            setattr(type(store), name, sabotaged(getattr(type(store), name)))
        deliver(path, open_store(store.address))
    except KilnError:
        pass
    finally:
        os._exit(len(reached))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("_compile_and_run_once")
@pytest.mark.parametrize("how", ["fail", "kill"])
def test_the_index_stays_valid_and_the_rerun_completes(store, tmp_path, monkeypatch, how):
    monkeypatch.setenv("KILN_SCRATCH", str(tmp_path))
    deliver(write_manifest(tmp_path, task()), store)
    for at in itertools.count(1):
        # Each round has new limits, so the weights are copied and everything else is uploaded.
        path = write_manifest(
            tmp_path, task(overrides={"q4f16_1": {"context_window_size": 1000 + at}})
        )
        before = served(store)
        interrupted = run_until(at, how, path, store)
        index = read_index(store)
        assert verify_store(store, index)[1] == []
        assert (
            served(store) == before or index.models[NAME].limits["context_window_size"] == 1000 + at
        )
        assert not deliver(path, store).failures
        assert read_index(store).models[NAME].limits["context_window_size"] == 1000 + at
        assert read_index(store).generation == at + 1
        if not interrupted:
            break
    assert at > 25
