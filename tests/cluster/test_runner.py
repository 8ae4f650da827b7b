"""What decides whether the cluster tests run. These need no cluster."""

import shutil

import pytest

from support import ROOT
from support.cluster import __main__ as runner
from support.cluster import inputs


@pytest.mark.parametrize(
    ("touched", "passed"),
    [
        ("docs/new.md", True),
        ("src/modelkiln/families/llama.py", True),
        ("src/modelkiln/airflow/pods.py", False),
        ("Dockerfile.worker", False),
        ("deploy/new/values.yaml", False),
        ("tests/cluster/test_pods.py", False),
        (inputs.PASSED, False),
    ],
)
def test_they_are_due_once_what_they_cover_has_changed(tmp_path, touched, passed):
    for pattern in inputs.COVERED:
        files = [path for path in ROOT.glob(pattern) if path.is_file()]
        assert files, f"{pattern} matches nothing"
        for path in files:
            (copy := tmp_path / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    assert not inputs.have_passed(tmp_path)
    (tmp_path / inputs.PASSED).write_text(inputs.digest())
    (tmp_path / touched).parent.mkdir(parents=True, exist_ok=True)
    with (tmp_path / touched).open("a") as file:
        file.write("\n")
    assert inputs.have_passed(tmp_path) == passed


def test_a_missing_program_or_a_full_disk_is_a_failure(monkeypatch):
    monkeypatch.setattr(runner, "new_cgroups", None)  # whatever happens, no cluster starts here
    monkeypatch.setattr(runner, "PROGRAMS", "sh absent-program")
    with pytest.raises(SystemExit, match="cannot run: absent-program not installed"):
        runner.main()
    monkeypatch.setattr(runner, "PROGRAMS", "sh")
    monkeypatch.setattr(runner, "DISK", 10**18)
    with pytest.raises(SystemExit, match="of disk, and TMPDIR has"):
        runner.main()
