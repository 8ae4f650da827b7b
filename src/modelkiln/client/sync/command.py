"""Runs the --on-change command, so that no part of an unfinished one outlives its sync."""

import os
import signal
import subprocess
from contextlib import suppress

from modelkiln.errors import CheckError

_WITH_WATCHDOG = """
exec 3<&0 </dev/null
(read -r ended <&3 || kill -s KILL 0) >/dev/null 2>&1 &
exec /bin/sh -c "$1" 3<&-
"""
"""A script that runs $1, and kills its process group if the sync dies and stdin closes."""


def run_command(command: str, variables: dict[str, str], timeout: float) -> None:
    """Run a shell command, or raise CheckError. A server that it started outlives its end."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _WITH_WATCHDOG, "sh", command],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=2,
        start_new_session=True,
    ) as process:
        try:
            code = process.wait(timeout)
        except BaseException as error:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            raise CheckError(
                f"The --on-change command did not end in {timeout:g} s. It should restart a "
                "server, and not be one."
            ) from None
        process.communicate(b"\n")
    if code:
        raise CheckError(f"The --on-change command exited with {code}. See the device's log.")
