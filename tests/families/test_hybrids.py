"""The families whose layers differ or keep a state, in every kind of step, beside transformers."""

import os
import pickle
import subprocess
import sys

import pytest

from modelkiln.runtime.probe import relative_error
from modelkiln.targets import Target
from support import CPU, CUDA, ROOT, cuda_emulator, reference
from support.libraries import shared_library
from support.shapes import prepare

FAMILIES = ["ministral3", "lfm2", "lfm3", "qwen3_5_text", "gemma4_text"]
STEPS = """
import pathlib, pickle, sys
from support.histories import every_kind_of_step
folder = pathlib.Path(sys.argv[1])
(folder / "logits").write_bytes(pickle.dumps(every_kind_of_step(folder, "sm" in sys.argv[2])))
"""


@pytest.mark.parametrize("target", [CPU, CUDA])
@pytest.mark.parametrize("family", FAMILIES)
def test_in_every_kind_of_step_a_library_is_its_source(tmp_path, family, target):
    design = prepare(tmp_path, f"{family}-q0f16")
    shared_library(design, Target.parse(target), tmp_path / "library.so")
    driver = cuda_emulator.build_driver(tmp_path / "driver", 126) if target == CUDA else {}
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", STEPS, tmp_path, target]
    subprocess.run(command, env=os.environ | driver | {"PYTHONPATH": path}, check=True)
    theirs, errors = reference.source_model(tmp_path / "source"), {}
    for what, tokens, logits in pickle.loads((tmp_path / "logits").read_bytes()):
        error = relative_error(logits, reference.logits(theirs, tokens)[-1])
        errors[what] = max(error, errors.get(what, 0))
    assert len(errors) >= 7
    assert max(errors.values()) < 0.005, errors
