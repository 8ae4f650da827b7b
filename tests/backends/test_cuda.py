import os
import re
import subprocess
import sys

import pytest

from modelkiln._util.gpu import find_gpu
from modelkiln.backends import cubin
from modelkiln.backends.native import library
from modelkiln.backends.native.compiler import compile_library
from modelkiln.backends.native.graph import Graph
from modelkiln.errors import CheckError
from modelkiln.targets import Target, host_cpu
from modelkiln.weights.formats import QUANTIZATIONS
from support import CPU, CUDA, ROOT, THREADS, cuda_emulator, engine, kiln, tool
from support.models import converted, write_model

# Between them: every layout, sizes that fill no tile, and each family's operators.
SHAPES = {
    "q4f16_ft": ("qwen2", {"vocab_size": 2509, "num_hidden_layers": 1}),
    "q3f16_1": ("gpt2", {"n_inner": 200, "n_layer": 1}),
    "q4f16_0": ("gemma2", {"head_dim": 256, "intermediate_size": 72, "num_hidden_layers": 1}),
    "q0f16": (
        "phi3",
        {
            "hidden_size": 96,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "rope_scaling": None,
            "intermediate_size": 72,
        },
    ),
    "q4f32_1": (
        "gpt_neox",
        {
            "hidden_size": 64,
            "num_attention_heads": 1,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
        },
    ),
}


def prepare(folder, quantization):
    name, changes = SHAPES.get(quantization, ("llama3", {}))
    design = converted(
        write_model(folder / "source", name, **changes), quantization, folder, engine.ACTIVE
    )
    compile_library(design, Target.parse(CPU), folder / "cpu.so", THREADS)
    return design


def compare_with_the_cpu(folder, environment):
    command = [sys.executable, "-m", "support.engine", folder]
    done = subprocess.run(
        command, cwd=ROOT / "tests", env=os.environ | environment, capture_output=True, text=True
    )
    assert "CUDA agrees with the CPU" in done.stdout, done.stderr


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    tool("g++")
    folder = tmp_path_factory.mktemp("driver")
    return folder, cuda_emulator.build_driver(folder)


@pytest.mark.parametrize("quantization", SHAPES)
def test_on_an_emulated_gpu_a_cuda_library_agrees_with_the_cpus(tmp_path, driver, quantization):
    design = prepare(tmp_path, quantization)
    kernels = cuda_emulator.build_library(design, CUDA, driver[0], tmp_path / "cuda.so")
    assert cubin.machine_code((tmp_path / "cuda.so").read_bytes()) == {80}
    compare_with_the_cpu(tmp_path, driver[1] | kernels)


@pytest.mark.gpu
@pytest.mark.skipif(find_gpu() is None, reason="there is no NVIDIA GPU")
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_on_a_real_gpu_a_cuda_library_agrees_with_the_cpus(tmp_path, quantization):
    compile_library(
        prepare(tmp_path, quantization),
        Target(host_cpu(), 126, find_gpu().sm),
        tmp_path / "cuda.so",
        THREADS,
    )
    compare_with_the_cpu(tmp_path, {})


def test_a_jetson_library_is_aarch64_with_machine_code_for_orin(tmp_path):
    tool("aarch64-linux-gnu-gcc")
    source = write_model(tmp_path / "source", tokenizer=False)
    (source / "model.safetensors").unlink()
    output = tmp_path / "orin.so"
    kiln(
        "compile",
        source,
        "--quantization",
        "q4f16_ft",
        "--target",
        "aarch64-cu126-sm87",
        "--output",
        output,
    )
    data = output.read_bytes()
    assert (cubin.library_cpu(data), cubin.machine_code(data)) == ("aarch64", {87})
    assert b"__global__" not in data
    with pytest.raises(CheckError, match="no machine code for sm_80"):
        cubin.require_target(output, Target.parse("aarch64-cu126-sm80"))
    with pytest.raises(CheckError, match="no x86_64 library"):
        cubin.require_target(output, Target.parse("x86_64-cu126-sm87"))


def test_a_library_of_source_text_is_a_failed_build_and_no_matrix_is_unpacked_whole(tmp_path):
    design, target = (
        converted(write_model(tmp_path / "source"), "q4f16_ft", tmp_path),
        Target.parse(CUDA),
    )
    device = library.tvm_target(target)
    module = Graph(design, device).module()
    # Every tensor that the layers make has a row for each token, so none is a weight matrix.
    made = re.findall(r"call_tir\(.*?R\.Tensor\(\((\w+),", module["layers"].script())
    assert set(made) == {"tokens"}
    library.lower(module, device).export_library(str(tmp_path / "text.so"))
    with pytest.raises(CheckError, match="no machine code for sm_80"):
        cubin.require_target(tmp_path / "text.so", target)
