import os

from modelkiln._util.isolate import isolated


def test_a_child_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    for name in ("runpy", "pickle", "modelkiln"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(tmp_path)
    assert isolated(os.getppid, "Asking") == os.getpid()
