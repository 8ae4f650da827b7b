import os
import re
import struct
import subprocess
import sys
import sysconfig
from itertools import product
from pathlib import Path

import pytest

from modelkiln.backends import cubin
from modelkiln.backends.choose import design_compiler
from modelkiln.backends.native import library
from modelkiln.backends.native.cuda import nvrtc
from modelkiln.backends.native.graph import operators
from modelkiln.backends.native.graph.functions import Graph, tensor
from modelkiln.errors import CheckError
from modelkiln.kit import kernels
from modelkiln.kit.timing import Kernels, Layer
from modelkiln.libtvm import offers
from modelkiln.settings import load_settings
from modelkiln.store.records import Runtime
from modelkiln.targets import CPUS, Target, host_cpu
from modelkiln.tir import relax
from modelkiln.weights.design import own_design
from support import CUDA, OTHER_CPU, THREADS, cuda_emulator, kiln, tool, with_tvm
from support.delivery import this_toolchain
from support.libraries import shared_library
from support.models import case, write_model
from support.shapes import prepare

CHECK = """
import sys
from pathlib import Path
from modelkiln.kit.checks import check_model
check_model(Path(sys.argv[1]), 1)
print(Path("/proc/self/maps").read_text())
"""


@pytest.mark.parametrize(
    ("shape", "tvm", "cuda"),
    [
        *product(["llama-q0f32"], ["0.25.0.post1", "0.26.0", "0.27.0.post1"], [126, 130]),
        *product(["qwen3_moe-q4f16_1"], ["0.25.0.post1", "0.27.0.post1"], [126]),
    ],
)
def test_one_library_runs_on_each_tvm_with_a_driver_of_either_cuda(tmp_path, shape, tvm, cuda):
    shared_library(prepare(tmp_path, shape), Target.parse(CUDA), tmp_path / "cuda.so")
    environment = cuda_emulator.build_driver(tmp_path / "driver", cuda) | with_tvm(tvm)
    command = [sys.executable, "-c", CHECK, tmp_path]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    packages = os.path.realpath(environment.get("PYTHONPATH", sysconfig.get_path("platlib")))
    assert set(re.findall(r"(/.*)/tvm/lib/libtvm_runtime.so", done.stdout)) == {packages}
    assert "libcudart" not in done.stdout, "NVIDIA's own was loaded, and not the driver's"
    assert Runtime(package="apache-tvm", version=tvm) in our_compiler().loads_on()


def our_compiler():
    return design_compiler(this_toolchain(), load_settings())


def test_a_runtime_is_asked_for_every_function_that_a_library_calls(tmp_path):
    data = b""
    for shape in ("gpt2-q3f16_1", "gemma3_text-q0f16", "qwen3_moe-q4f16_1"):
        design = prepare(tmp_path / shape, shape)
        data += shared_library(design, Target.parse(CUDA), tmp_path / "cuda.so").read_bytes()
    called = set(map(bytes.decode, re.findall(rb"vm\.builtin\.(\w+)", data)))
    assert called == {*offers.VM_FUNCTIONS, "cuda_graph"}


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("sm", [87, 100, 110, 120, 121])
def test_each_cuda_13_target_has_machine_code_for_its_own_gpu(tmp_path, cpu, sm):
    if cpu == OTHER_CPU:
        tool(f"{cpu}-linux-gnu-gcc")
    target, layer = Target(cpu, 130, sm), Layer("q4f16_ft", "up", 64, 64, "float16", [])
    our_compiler().require_target(target)
    kernels.build(Kernels([layer], [], [], 8), target, tmp_path / "up.so", THREADS)
    data = (tmp_path / "up.so").read_bytes()
    assert (cubin.library_cpu(data), cubin.machine_code(data)) == (cpu, {sm})
    assert b"release 13.0" in data


@pytest.mark.parametrize(
    ("target", "sm"), [("aarch64-cu126-sm87", 87), ("aarch64-cu130-sm110", 110)]
)
def test_a_jetson_library_is_aarch64_with_machine_code_for_its_gpu(tmp_path, target, sm):
    tool("aarch64-linux-gnu-gcc")
    source = write_model(tmp_path / "source", tokenizer=False, num_hidden_layers=1)
    (source / "model.safetensors").unlink()
    output = tmp_path / "jetson.so"
    kiln(
        "compile",
        source,
        "--quantization",
        "q4f16_ft",
        "--target",
        target,
        "--output",
        output,
    )
    data = output.read_bytes()
    assert (cubin.library_cpu(data), cubin.machine_code(data)) == ("aarch64", {sm})
    assert b"__global__" not in data
    with pytest.raises(CheckError, match="no machine code for sm_80"):
        cubin.require_target(output, Target.parse("aarch64-cu126-sm80"))
    with pytest.raises(CheckError, match="no x86_64 library"):
        cubin.require_target(output, Target.parse("x86_64-cu126-sm87"))


def test_each_module_of_a_library_needs_machine_code_that_the_target_runs(tmp_path):
    def compiled(sm):
        return nvrtc.compile_cubin(b"__global__ void f() {}", Target(host_cpu(), 126, sm))

    def fat(*gpus):
        images = {sm: compiled(sm) for sm in gpus}
        body = b"".join(
            struct.pack("<HHIQ12xI32x", 2, 257, 64, len(image), sm) + image
            for sm, image in images.items()
        )
        return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body

    def require(*modules):
        (tmp_path / "x.so").write_bytes(Path(sys.executable).read_bytes()[:64] + b"".join(modules))
        cubin.require_target(tmp_path / "x.so", Target(host_cpu(), 126, 86))

    require(compiled(86), compiled(80), fat(80, 90))
    for foreign in (compiled(90), fat(90)):
        with pytest.raises(CheckError, match=r"Part of the library .* was compiled for sm_90"):
            require(fat(86), foreign)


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
