"""Our compiler. Importing this package does not import TVM; its `library` module does."""

from pathlib import Path

from modelkiln.targets import Target
from modelkiln.weights.design import Design

REVISION = 1
"""Part of every library key. Raise it when the same model would give another library."""


def compile_library(design: Design, target: Target, output: Path, threads: int) -> None:
    from modelkiln.backends.native import library

    library.build(design, target, output, threads)
