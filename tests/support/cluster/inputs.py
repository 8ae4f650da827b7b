"""Whether what the cluster tests cover has changed since they last passed.

As a script, which needs nothing installed, it exits with 0 if nothing has.
"""

import hashlib
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
PASSED = "tests/cluster/passed.sha256"
COVERED = """
    Dockerfile* .dockerignore pyproject.toml requirements.txt requirements/* deploy/**/*
    dags/*.py plugins/*.py src/modelkiln/airflow/*.py src/modelkiln/backends/toolchain.py
    src/modelkiln/cli/pieces.py src/modelkiln/pipeline/build_plan.py src/modelkiln/pipeline/pod.py
    src/modelkiln/cli/doctor.py src/modelkiln/doctor/builder.py
    tests/cluster/*.py tests/support/cluster/*.py tests/support/servers.py scripts/install-tools
""".split()


def digest(root=ROOT):
    sha256 = hashlib.sha256()
    for path in sorted({p for pattern in COVERED for p in root.glob(pattern) if p.is_file()}):
        sha256.update(repr((path.relative_to(root).as_posix(), path.read_bytes())).encode())
    return sha256.hexdigest() + "\n"


def have_passed(root=ROOT):
    return (root / PASSED).exists() and (root / PASSED).read_text() == digest(root)


if __name__ == "__main__":
    sys.exit(not have_passed())
