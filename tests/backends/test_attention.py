import os
import subprocess
import sys

import numpy as np
import pytest

from modelkiln.kit.checks import ACTIVE
from modelkiln.kit.models import LIMITS
from modelkiln.runtime.probe import relative_error
from modelkiln.targets import Target
from support import CPU, CUDA, cuda_emulator, reference
from support.libraries import shared_library
from support.models import converted, edit_tensors
from support.shapes import prepare

STEP = """
import sys, pathlib, numpy
from modelkiln.runtime.model import Model
folder = pathlib.Path(sys.argv[1])
model = Model(folder, folder / "library.so", threads=1, gpu="sm" in sys.argv[2])
numpy.save(folder / "logits", [model.prefill([7] * 3), model.prefill([7] * 2), model.decode(7)])
"""


@pytest.mark.parametrize("target", [CPU, CUDA])
def test_scores_far_below_zero_still_attend_as_pythias_do(tmp_path, target):
    def oppose(tensors):
        layer = "model.layers.0.self_attn.{}_proj.weight"
        tensors[layer.format("q")] *= 1024
        tensors[layer.format("k")] = -tensors[layer.format("q")]

    design, source = prepare(tmp_path, "llama-q0f32"), tmp_path / "source"
    edit_tensors(source, oppose)
    converted(source, "q0f32", tmp_path / "opposed", ACTIVE, **LIMITS)
    shared_library(design, Target.parse(target), tmp_path / "opposed" / "library.so")
    driver = cuda_emulator.build_driver(tmp_path / "driver", 126) if target == CUDA else {}
    command = [sys.executable, "-c", STEP, tmp_path / "opposed", target]
    subprocess.run(command, env=os.environ | driver, check=True)
    expected = reference.logits(reference.source_model(source), [7] * 6)[[2, 4, 5]]
    assert relative_error(np.load(tmp_path / "opposed" / "logits.npy"), expected) < 1e-4
