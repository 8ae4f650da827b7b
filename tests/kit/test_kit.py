"""The kit, on the emulated GPU. It is also the test of every CUDA kernel."""

import json
import os
import re
import shutil
import subprocess
import venv
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from modelkiln._util.gpu import find_gpu
from modelkiln.backends.native.cuda import nvrtc
from modelkiln.families import FAMILIES
from modelkiln.kit import write
from modelkiln.kit.attention import Heads
from modelkiln.kit.models import MODELS
from modelkiln.settings import load_settings
from modelkiln.targets import Target
from modelkiln.weights.formats import FORMATS, QUANTIZATIONS
from support import CPU, CUDA, OTHER_CPU, cuda_emulator, kiln
from support.libraries import in_this_process, shared_library

pytestmark = pytest.mark.xdist_group("kit")
SMALLEST = "llama-q0f32"
SMALL = {"ATTENTIONS": [Heads("small", 2, 1, 64)], "CONTEXTS": [9, 70], "VOCAB_SIZE": 2100}


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    """Its timed kernels are small, because the emulator would take an hour over an 8B model's."""
    folder = tmp_path_factory.mktemp("kit") / "a kit"
    with (
        in_this_process(),
        patch.multiple(write, SIZES={"up": (128, 192)}, **SMALL),
        patch.object(write, "isolated", lambda call, _: shared_library(*call.args[:3], call.func)),
    ):
        assert write.write_kit(folder, Target.parse(CUDA), None, load_settings()) < 60e6
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a kit with a Python that has nothing but numpy, and the driver of JetPack 6."""
    base = tmp_path_factory.mktemp("bare")
    venv.create(base, symlinks=True)
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (next(base.glob("lib/*/site-packages")) / path.name).symlink_to(path)
    driver = cuda_emulator.build_driver(base / "driver", cuda=126)

    def run_kit(kit, *arguments, expect=0, **environment):
        done = subprocess.run(
            [base / "bin" / "python", kit, *arguments],
            env=os.environ | driver | environment,
            cwd=base,
            capture_output=True,
            text=True,
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run_kit


def test_it_has_every_family_and_every_format():
    assert {quantization for _, quantization in MODELS.values()} == QUANTIZATIONS.keys()
    assert {FAMILIES[config["model_type"]] for config, _ in MODELS.values()} == {*FAMILIES.values()}


def test_it_passes_and_times_every_kernel(kit, run, tmp_path):
    assert run(kit, "--tokens", "33", "--json", tmp_path / "out.json").endswith("All passed.\n")
    results = json.loads((tmp_path / "out.json").read_text())
    assert (len(results["logit_errors"]), results["gpu"]) == (len(MODELS), {"sm": 80, "cuda": 126})
    assert {row["kernel"] for row in results["kernels"] if row["seconds"]} == {
        *(f"up_{quantization}" for quantization in FORMATS),
        *(f"attention_{kind}_small" for kind in ("decode", "prefill", "fresh")),
        "sample_tokens",
    }


def test_it_fails_when_a_weight_is_spoiled(kit, run, tmp_path):
    copy = shutil.copytree(kit, tmp_path / "kit")
    shard = copy / "models" / SMALLEST / "params_shard_0.bin"
    data = bytearray(shard.read_bytes())
    data[-2] ^= 1
    shard.write_bytes(data)
    said = run(copy, "--only", SMALLEST, expect=1)
    assert f"FAILED models/{SMALLEST}/params_shard_0.bin is missing or damaged" in said


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("rsqrtf(", "1.05f * rsqrtf(", "against the CPU's, is"),
        ("536870912", "0", "renormalize_by_top_p"),
    ],
    ids=["norm", "sampler"],
)
def test_it_fails_when_a_kernel_is_spoiled(kit, run, tmp_path, right, wrong, cause):
    for source in cuda_emulator.sources_of(kit / "models" / SMALLEST / "cuda.so"):
        spoiled = tmp_path / source.name
        spoiled.write_text(source.read_text().replace(right, wrong))
        cuda_emulator.build_kernels(spoiled)
    assert cause in run(kit, "--only", SMALLEST, expect=1, EMULATED_KERNELS=str(tmp_path))


def test_it_fails_when_a_gpu_takes_another_tokens_adapter(kit, run, tmp_path):
    name, header = "gpt_neox-q4f32_1", (nvrtc.KERNELS / "lora.cuh").read_text()
    (tmp_path / "spoiled.cuh").write_text(header.replace("adapters)[token]", "adapters)[0]"))
    linear = (nvrtc.KERNELS / "linear.cuh").read_text().replace("<lora.cuh>", '"spoiled.cuh"')
    (tmp_path / "users.cuh").write_text(linear)
    for source in cuda_emulator.sources_of(kit / "models" / name / "cuda.so"):
        text = source.read_text().replace("<lora.cuh>", '"spoiled.cuh"')
        (tmp_path / source.name).write_text(text.replace("<linear.cuh>", '"users.cuh"'))
        cuda_emulator.build_kernels(tmp_path / source.name)
    assert "with adapters" in run(kit, "--only", name, expect=1, EMULATED_KERNELS=str(tmp_path))


def test_on_another_gpu_it_says_which_kit_to_make(kit, run, tmp_path):
    said = run(kit, expect=2, **cuda_emulator.build_driver(tmp_path, sm=120))
    assert re.search(r"this one is sm120.*--target \w+-cu130-sm120", said)


def test_what_cannot_be_made_is_refused_before_compiling(tmp_path):
    (tmp_path / "mine").touch()
    assert "not an empty folder" in kiln("kit", tmp_path, expect=2).stderr
    new = ("kit", tmp_path / "new", "--target")
    assert "is for a GPU" in kiln(*new, CPU, expect=2).stderr
    assert re.search("--packages|no linker", kiln(*new, f"{OTHER_CPU}-cu126-sm87", expect=2).stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.gpu
@pytest.mark.skipif(find_gpu() is None, reason="there is no NVIDIA GPU")
def test_it_passes_on_a_real_gpu(run, tmp_path):
    kiln("kit", tmp_path / "kit")
    print(run(tmp_path / "kit", LD_LIBRARY_PATH=os.environ.get("LD_LIBRARY_PATH", "")))
