"""What a process holds itself to in a pod: the GPU that it was given, and its time."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelkiln._util.gpu import Gpu, look_for_gpu
from modelkiln.errors import KilnError
from modelkiln.pipeline.build_plan import GPUS_VARIABLE, SECONDS_VARIABLE, Reply


def given_gpu() -> Gpu | None:
    """Without it a build would run nothing on a GPU, and still publish."""
    found = look_for_gpu()
    if isinstance(found, Gpu):
        return found
    if os.environ.get(GPUS_VARIABLE):
        raise KilnError(
            f"This pod was given a GPU, and sees none: {found}. Check the node's driver, and that "
            "pods get NVIDIA's container runtime (a pod template can name its runtimeClassName). "
            "To build without a GPU, set KILN_GPUS=0."
        )
    return None


@contextmanager
def time_limit(reply: Path | None, advice: str) -> Iterator[None]:
    """Kubernetes' own deadline would also count the pulling of the image."""
    seconds = os.environ.get(SECONDS_VARIABLE)
    if not (seconds and reply):
        yield
        return

    def end() -> None:
        Reply(error=f"The pod did not finish in {seconds} s. {advice}").write(reply)
        os._exit(KilnError.exit_code)  # no thread is waited for, and the pod ends with us

    timer = threading.Timer(int(seconds), end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
