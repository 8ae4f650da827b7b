import logging
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from modelkiln._util.isolate import ResourceError, isolated
from modelkiln._util.text import read_json
from modelkiln.errors import InputError, KilnError
from support import KILN, with_own_mounts


def test_a_child_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    for name in ("runpy", "pickle", "modelkiln"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(tmp_path)
    assert isolated(os.getppid, "Asking") == os.getpid()


def test_our_own_error_comes_back_as_itself(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent"):
        isolated(partial(read_json, tmp_path / "absent"), "Reading")


@pytest.mark.parametrize(
    ("call", "timeout", "cause", "kind"),
    [
        (partial(int, "x"), None, "Working exited with 1. ValueError", KilnError),
        (partial(signal.raise_signal, 9), None, "Working was killed.*memory", ResourceError),
        (partial(Path("/dev/full").write_text, "x"), None, "No space left", ResourceError),
        (signal.pause, 1, "Working did not finish in 1 s", KilnError),
    ],
)
def test_a_crash_or_a_hang_is_an_error_that_a_retry_may_mend(call, timeout, cause, kind):
    with pytest.raises(KilnError, match=cause) as caught:
        isolated(call, "Working", timeout)
    assert type(caught.value) is kind


def test_a_reply_needs_no_room_on_the_scratch_disk(tmp_path):
    (tmp_path / "ask.py").write_text(
        "import functools; from modelkiln._util.isolate import isolated\n"
        "print(len(isolated(functools.partial(bytes, 99_999), 'Working')))"
    )
    script = f"mkdir tmp; mount -t tmpfs -o size=4k none tmp; TMPDIR=$PWD/tmp {KILN[0]} ask.py"
    assert with_own_mounts(script, tmp_path).stdout == "99999\n"


def test_what_a_child_logs_is_shown(capfd):
    isolated(partial(logging.getLogger("modelkiln.child").info, "half way"), "Working")
    assert capfd.readouterr().err == "half way\n"
