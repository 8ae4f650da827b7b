"""A process in a pod: its argument, its last words, its GPU and its time limit."""

import base64
import binascii
import os
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError
from typing_extensions import Self

from modelkiln._util import text
from modelkiln._util.gpu import Gpu, look_for_gpu
from modelkiln.errors import InputError, KilnError

_ENCODED = "base64:"
REPLY_BYTES = 4096
"""All that Kubernetes keeps of a container's termination message."""
QUICK_POD_SECONDS = 600
"""How long the toolchain's pod and the doctor's may run."""


class Argument(BaseModel):
    """What a pod is told on its command line. It holds no secret."""

    def encode(self) -> str:
        """As one word, in which Jinja, a shell and Kubernetes' $(NAME) find nothing.

        It is compressed, since Linux allows an argument 128 KiB.
        """
        packed = zlib.compress(self.model_dump_json().encode())
        return _ENCODED + base64.urlsafe_b64encode(packed).decode()

    @classmethod
    def load(cls, argument: str) -> Self:
        """Read what `encode` gave, a JSON file, or stdin for `-`."""
        content: str | bytes
        try:
            if argument.startswith(_ENCODED):
                content = zlib.decompress(base64.urlsafe_b64decode(argument.removeprefix(_ENCODED)))
            elif argument == "-":
                content = text.decode(sys.stdin.buffer.read(), "stdin")
            else:
                content = text.read_text(Path(argument), "job")
            return cls.model_validate_json(content)
        except (binascii.Error, zlib.error, ValidationError) as error:
            raise InputError(
                f"That is not a job ({str(error)[:200]}). Give a `job` from `kiln plan --json`, "
                "made by the same release of modelkiln."
            ) from None


class Reply(BaseModel):
    """A pod's termination message: the version that it built, or why it failed."""

    error: str | None = None
    version: str | None = None

    def write(self, path: Path) -> None:
        reply = self
        while len(reply.model_dump_json().encode()) > REPLY_BYTES and reply.error:
            reply = Reply(error=reply.error[: len(reply.error) * 3 // 4] + "...")
        path.write_text(reply.model_dump_json(), encoding="utf-8")

    @classmethod
    def parse(cls, words: str | None) -> "Reply":
        try:
            return cls.model_validate_json(words or "{}")
        except ValidationError:
            return cls()


def require_gpu() -> None:
    """Fail in a pod that was given a GPU and sees none. It would publish what no GPU has run."""
    if not isinstance(found := look_for_gpu(), Gpu):
        raise KilnError(
            f"This pod was given a GPU, and sees none: {found}. Check the node's driver, and that "
            "pods get NVIDIA's container runtime (a pod template can name its runtimeClassName). "
            "To build without a GPU, set KILN_GPUS=0."
        )


@contextmanager
def replying(
    path: Path | None,
    seconds: int | None = QUICK_POD_SECONDS,
    if_late: str = "The task's log has its output.",
) -> Iterator[None]:
    """Write the cause of a failure to `path`, and end the process once its `seconds` are over.

    Kubernetes' own deadline would also count the pulling of the image.
    """
    if path is None:
        yield
        return

    def end() -> None:
        Reply(error=f"The pod did not finish in {seconds} s. {if_late}").write(path)
        os._exit(KilnError.exit_code)  # no thread is waited for, and the pod ends with us

    timer = threading.Timer(seconds or 0, end)
    if seconds:
        timer.start()
    try:
        yield
    except Exception as error:
        Reply(error=describe_error(error)).write(path)
        raise
    finally:
        timer.cancel()


def describe_error(error: Exception) -> str:
    """An error in words. One that is not ours is named by its type."""
    return str(error) if isinstance(error, KilnError) else f"{type(error).__name__}: {error}"
