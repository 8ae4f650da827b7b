"""Runs a call in a process that is killed at its nth change to the disk."""

import itertools
import multiprocessing
import os
import signal
import sys

_CHANGES = {
    *(f"os.{name}" for name in "link mkdir remove rename rmdir symlink utime".split()),
    "subprocess.Popen",
}
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["modelkiln.client.pull", "modelkiln.client.sync.device", "pytest"])


def _run(call, step, environment):
    os.environ.update(environment)
    steps = itertools.count(1)

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    call()
    os._exit(0)


def killed_at(step, call):
    """False if the call, which must be picklable, ended before that step. 0 is no step."""
    process = _CONTEXT.Process(target=_run, args=(call, step, dict(os.environ)))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)
