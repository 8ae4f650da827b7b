"""The last release's own code, to run beside today's."""

import subprocess

import pytest

from support import ROOT

LAST_RELEASE = "a21eb10"


def last_release(folder):
    """Unpacks its source into `folder`, and returns the path for PYTHONPATH."""
    archive = subprocess.run(["git", "archive", LAST_RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the commit {LAST_RELEASE}")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return folder / "src"
