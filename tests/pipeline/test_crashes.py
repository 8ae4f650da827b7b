"""A run is failed, and killed, at each of its store operations in turn."""

import itertools
import os
import signal
import threading
import traceback
from contextlib import suppress

import pytest

from modelkiln.checks import smoke
from modelkiln.client.verify import verify_store
from modelkiln.errors import MissingObjectError, StoreError
from modelkiln.pipeline.build import libraries
from modelkiln.store.index import read_index
from support import open_store, task, write_manifest
from support.delivery import deliver
from support.versions import served

OPERATIONS = ("read", "stream", "write", "commit", "upload", "copy", "scan")
NAME = "tiny-q4f16_1-MLC"
FINISHED, FAILED, KILLED, WRONG = 0, 3, -signal.SIGKILL, 4
INJECTED = "injected fault"


@pytest.fixture
def _compile_and_run_once(monkeypatch):
    """There are a hundred builds of one model here, so these two real results are remembered."""
    known, real_compile, real_run = {}, libraries.Libraries._compile, smoke.run

    def compile_once(self, target, compiler):
        output = self._attempt.folder / target.library
        if "library" not in known:
            real_compile(self, target, compiler)
            known["library"] = output.read_bytes()
        output.write_bytes(known["library"])

    monkeypatch.setattr(libraries.Libraries, "_compile", compile_once)
    monkeypatch.setattr(
        smoke, "run", lambda *a: known.get("run") or known.setdefault("run", real_run(*a))
    )


def sabotage(kind, at, how, log):
    """Kill the process before the `at`th operation, or let that happen and say that it failed."""
    counter, lock = itertools.count(1), threading.Lock()

    def sabotaged(name, real):
        def operation(*arguments):
            with lock:
                now = next(counter) == at
            if not now:
                return real(*arguments)
            with log.open("a") as file:
                print(name, file=file)
            if how == KILLED:
                os.kill(os.getpid(), signal.SIGKILL)
            with suppress(MissingObjectError):
                real(*arguments)
            raise StoreError(INJECTED)

        return operation

    for name in OPERATIONS:
        setattr(kind, name, sabotaged(name, getattr(kind, name)))


def run_until(at, how, path, store, log):
    """Returns how a child process ended. Any failure but the injected one is WRONG."""
    before = log.read_text()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    code = WRONG
    try:
        sabotage(type(store), at, how, log)
        try:
            causes = [
                failure.detail for failure in deliver(path, open_store(store.address)).failures
            ]
        except StoreError as error:
            causes = [str(error)]
        assert all(INJECTED in cause for cause in causes), causes
        code = FINISHED if log.read_text() == before else FAILED
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


# Only a folder can be left locked or half written by a kill, and only S3 can lose a reply.
@pytest.mark.parametrize(
    ("store", "how"),
    [("folder", KILLED), ("s3", FAILED)],
    indirect=["store"],
    ids=["killed", "failed"],
)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("_compile_and_run_once")
def test_the_index_stays_valid_and_the_rerun_completes(store, tmp_path, monkeypatch, how):
    monkeypatch.setenv("KILN_SCRATCH", str(tmp_path))
    (log := tmp_path / "sabotaged").touch()
    deliver(write_manifest(tmp_path, task()), store)
    for at in itertools.count(1):
        # Each round has new limits, so the weights are copied and everything else is uploaded.
        context = 1000 + at
        path = write_manifest(
            tmp_path, task(overrides={"q4f16_1": {"context_window_size": context}})
        )
        before = served(store)
        ended = run_until(at, how, path, store, log)
        reached = len(log.read_text().split()) == at
        assert ended == (how if reached else FINISHED)
        index = read_index(store)
        assert verify_store(store, index)[1] == []
        is_new = index.models[NAME].limits["context_window_size"] == context
        assert is_new or (reached and served(store) == before)
        assert not deliver(path, store).failures
        index = read_index(store)
        assert (index.models[NAME].limits["context_window_size"], index.generation) == (
            context,
            at + 1,
        )
        if not reached:
            break
    assert set(log.read_text().split()) == set(OPERATIONS)
