import logging
import os
import signal
from functools import partial

import pytest

from modelkiln._util.isolate import isolated
from modelkiln._util.text import read_json
from modelkiln.errors import InputError, KilnError


def test_a_child_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    for name in ("runpy", "pickle", "modelkiln"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(tmp_path)
    assert isolated(os.getppid, "Asking") == os.getpid()


def test_our_own_error_comes_back_as_itself(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent"):
        isolated(partial(read_json, tmp_path / "absent"), "Reading")


@pytest.mark.parametrize(
    ("call", "timeout", "cause"),
    [
        (partial(int, "x"), None, "(?s)Working exited with 1.*ValueError"),
        (partial(signal.raise_signal, signal.SIGKILL), None, "Working was killed.*memory"),
        (signal.pause, 1, "Working did not finish in 1 s"),
    ],
)
def test_a_crash_or_a_hang_is_an_error_that_a_retry_may_mend(call, timeout, cause):
    with pytest.raises(KilnError, match=cause) as caught:
        isolated(call, "Working", timeout)
    assert not isinstance(caught.value, InputError)


def test_what_a_child_logs_is_shown(capfd):
    isolated(partial(logging.getLogger("modelkiln.child").info, "half way"), "Working")
    assert capfd.readouterr().err == "half way\n"
