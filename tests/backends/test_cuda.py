import os
import re
import subprocess
import sys

import pytest

from modelkiln._util.gpu import find_gpu
from modelkiln.backends import cubin
from modelkiln.backends.native import library, operators
from modelkiln.backends.native.compiler import compile_library
from modelkiln.backends.native.graph import Graph, tensor
from modelkiln.errors import CheckError
from modelkiln.targets import Target, host_cpu
from modelkiln.weights.design import own_design
from modelkiln.weights.ir import relax
from support import CUDA, ROOT, THREADS, cuda_emulator, kiln, tool
from support.models import case, write_model
from support.shapes import ON_BOTH, SHAPES, prepare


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


@pytest.mark.parametrize("shape", ON_BOTH)
def test_on_an_emulated_gpu_a_cuda_library_agrees_with_the_cpus(tmp_path, driver, shape):
    design = prepare(tmp_path, shape)
    kernels = cuda_emulator.build_library(design, CUDA, driver[0], tmp_path / "cuda.so")
    assert cubin.machine_code((tmp_path / "cuda.so").read_bytes()) == {80}
    compare_with_the_cpu(tmp_path, driver[1] | kernels)


@pytest.mark.gpu
@pytest.mark.skipif(find_gpu() is None, reason="there is no NVIDIA GPU")
@pytest.mark.parametrize("shape", [*SHAPES, "llama2 q0f32"])
def test_on_a_real_gpu_a_cuda_library_agrees_with_the_cpus(tmp_path, shape):
    compile_library(
        prepare(tmp_path, shape),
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


def test_no_matrix_is_unpacked_whole():
    design = own_design(case("llama3")["config"], "q4f16_ft", {}, None)
    module = Graph(design, library.tvm_target(Target.parse(CUDA))).module()
    # Every tensor that the layers make has a row for each token, so none is a weight matrix.
    made = re.findall(r"call_tir\(.*?R\.Tensor\(\((\w+),", module["layers"].script())
    assert set(made) == {"tokens"}


def test_a_library_of_source_text_is_a_failed_build(tmp_path):
    builder, target = relax.BlockBuilder(), Target.parse(CUDA)
    with builder.function("main", [x := tensor("x", (2, 8), "float32")]):
        builder.emit_func_output(builder.emit_te(operators.last_row, x))
    executable = library.lower(builder.finalize(), library.tvm_target(target))
    executable.export_library(str(tmp_path / "text.so"))
    assert b"__global__" in (tmp_path / "text.so").read_bytes()
    with pytest.raises(CheckError, match="no machine code for sm_80"):
        cubin.require_target(tmp_path / "text.so", target)
