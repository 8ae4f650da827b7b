"""The model runner: a child process that holds a model's library, weights and KV cache.

Ending a process is the one sure way to free what it had on a GPU. And a library that crashes or
hangs there leaves the server its socket and its clients.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, cast

from modelkiln._util import isolate
from modelkiln._util.tensors import Array
from modelkiln.errors import KilnError
from modelkiln.runtime.engine.draft_model import Wish
from modelkiln.runtime.engine.draws import Draw, Drawn
from modelkiln.runtime.engine.model import Model

_LONGEST_CALL = 600
"""The seconds after which a loaded model that has not answered is taken to hang."""
_BUFFER = 2**22


class Runner:
    """Makes a `loaded` in a child process, and calls its methods there.

    The child also ends with the thread that made this, so that thread must last.
    """

    loaded: ClassVar[type]
    copied: ClassVar[str]
    """The names of the plain data that is copied from the child, once."""

    def __init__(self, folder: Path, library: Path, *, timeout: float, **options: Any) -> None:
        """Load a model within `timeout` seconds. The `options` are those of `loaded`."""
        self._socket, theirs = socket.socketpair()
        self._replies, self._output = self._socket.makefile("rb"), isolate.memory_file()
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
            self._process = subprocess.Popen(
                isolate.module_command(__name__),
                stdin=theirs.fileno(),
                stdout=self._output,
                stderr=self._output,
                env=isolate.child_environment(),
                start_new_session=True,
            )
        try:
            self._socket.settimeout(timeout)
            vars(self).update(self._call(self.loaded, self.copied, folder, library, options))
            self._socket.settimeout(min(timeout, _LONGEST_CALL))
        except BaseException:
            self.close()
            raise

    def _call(self, *message: object) -> Any:
        try:
            self._socket.sendall(pickle.dumps(message))
            result = pickle.load(self._replies)
        except TimeoutError:
            self.kill()
            raise KilnError(
                f"The library gave no answer in {self._socket.gettimeout():g} s."
            ) from None
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.wait()
            raise self._exit_error() from None
        if isinstance(result, KilnError):
            raise result
        return result

    def _exit_error(self) -> KilnError:
        self._output.seek(0)
        output = self._output.read().decode(errors="replace").strip()
        return isolate.exit_error("The library", self._process.returncode, output)

    def crash(self) -> KilnError | None:
        """Why the child has ended, if it has."""
        return None if self._process.poll() is None else self._exit_error()

    def kill(self) -> None:
        """End the child, and with it any call that another thread is in."""
        self._process.kill()

    def close(self) -> None:
        """End the child, and wait until its memory is free."""
        self.kill()
        self._process.wait()
        for file in (self._replies, self._socket, self._output):
            file.close()


class ModelRunner(Runner, Model):
    loaded, copied = Model, "gpu metadata sequences capacity max_model_len chunk has_draft"

    def forward_tile(self, sequence: int, pixels: Array) -> None:
        self._call("forward_tile", sequence, pixels)

    def forward(self, *arguments: Any) -> None:
        self._call("forward", *arguments)

    def logits(self, first: int = 0, count: int | None = None) -> Array:
        return cast(Array, self._call("logits", first, count))

    def sample(self, draws: Sequence[tuple[int, Draw]]) -> list[Drawn | None]:
        return list(self._call("sample", draws))

    def propose(
        self, wishes: Mapping[int, Wish], running: Collection[int]
    ) -> dict[int, list[Drawn]]:
        return dict(self._call("propose", wishes, running))

    def step(self, *arguments: Any) -> Array:
        return cast(Array, self._call("step", *arguments))

    def checkpoint(self, sequence: int, key: Hashable, lasting: bool = True) -> None:
        self._call("checkpoint", sequence, key, lasting)

    def checkpoints(self) -> set[Hashable]:
        return set(self._call("checkpoints"))

    def fork(self, sequence: int, child: int, length: int, checkpoint: Hashable = None) -> None:
        self._call("fork", sequence, child, length, checkpoint)

    def split_first_page(self, sequence: int) -> None:
        self._call("split_first_page", sequence)

    def retire(self, sequence: int, count: int) -> None:
        self._call("retire", sequence, count)

    def pop_tokens(self, sequence: int, count: int) -> None:
        self._call("pop_tokens", sequence, count)

    def free_pages(self) -> int:
        return int(self._call("free_pages"))

    def remove_sequence(self, sequence: int = 0) -> None:
        self._call("remove_sequence", sequence)

    def top(self, logits: Array) -> int:
        return int(self._call("top", logits))


def _serve(parent: socket.socket) -> None:
    """Load the model that the first message names, and then call the method that each names."""
    messages, replies = parent.makefile("rb"), parent.makefile("wb")
    model = None
    while True:
        message, result = pickle.load(messages), object()
        try:
            if model is None:
                kind, copied, folder, library, options = message
                model = kind(folder, library, **options)
                result = {name: getattr(model, name) for name in copied.split()}
            else:
                name, *arguments = message
                result = getattr(model, name)(*arguments)
        except KilnError as error:
            result = error
        pickle.dump(result, replies, pickle.HIGHEST_PROTOCOL)  # which copies no array
        replies.flush()


if __name__ == "__main__":
    isolate.end_with_parent()
    # The server ends this process, once the answers that it is making have ended.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with isolate.exiting_on_error(), suppress(EOFError, ConnectionError):
        _serve(socket.socket(fileno=sys.stdin.fileno()))
    os._exit(0)
