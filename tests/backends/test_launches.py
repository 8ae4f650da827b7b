"""What a GPU is asked to do for a decoded token."""

import os
import subprocess
import sys
from functools import cache

import pytest

from modelkiln.backends.native import library
from modelkiln.backends.native.cuda import linear, nvrtc, sampling
from modelkiln.backends.native.graph.functions import Graph, add_metadata
from modelkiln.backends.native.ops.linear import Linear
from modelkiln.errors import KilnError
from modelkiln.kit.attention import Heads
from modelkiln.kit.kernels import attention_kernel
from modelkiln.targets import Target, host_cpu
from modelkiln.tir import relax
from modelkiln.weights.design import own_design
from modelkiln.weights.formats import FORMATS
from support import CUDA, cuda_emulator
from support.cuda_emulator import counting
from support.libraries import for_emulator, shared_library
from support.models import case
from support.shapes import prepare

DECODE = """
import sys, pathlib
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.probe import relative_error
folder = pathlib.Path(sys.argv[1])
gpu, cpu = (Model(folder, folder / f"{n}.so", threads=1, gpu=n == "cuda") for n in ("cuda", "cpu"))
for step in [[5, 6], [7], [8], [9, 10, 11], [12]]:
    logits = [model.prefill(step) if step[1:] else model.decode(*step) for model in (gpu, cpu)]
    assert relative_error(*logits) < 0.005, step
"""


def test_a_llama_layer_takes_seven_launches_and_four_of_them_are_one_graph(tmp_path):
    shared_library(prepare(tmp_path, "llama3-q4f16_1"), Target.parse(CUDA), tmp_path / "cuda.so")
    driver = cuda_emulator.build_driver(tmp_path / "driver", 126)
    environment = os.environ | driver | {"EMULATED_LOG": str(tmp_path / "log")}
    subprocess.run([sys.executable, "-c", DECODE, tmp_path], env=environment, check=True)
    layer = counting.last_whole_layer(counting.read(tmp_path / "log"))
    assert [launch.how for launch in layer] == [*["launch"] * 3, "graph", *["replay"] * 4]


def test_a_state_too_wide_for_shared_memory_is_normed_apart():
    def kernels(hidden):
        config = case("llama3")["config"] | {"hidden_size": hidden, "head_dim": 64}
        design = own_design(config, "q4f16_1", {}, None)
        module = Graph(design, library.tvm_target(Target.parse(CUDA))).module()
        return module["decode"].script()

    assert "norm_linear_qkv" in kernels(16384)
    assert "norm_linear" not in kernels(16384 + 64)


@pytest.mark.parametrize(("vocab", "cuda", "sm"), [(65_536, 126, 87), (200_064, 130, 110)])
def test_no_kernel_tries_to_hold_a_real_vocabulary_in_registers(vocab, cuda, sm, monkeypatch):
    monkeypatch.setattr(Graph, "add_cache", lambda _: None)  # whose kernels see no vocabulary
    config = case("llama3")["config"] | {"vocab_size": vocab, "num_hidden_layers": 1}
    with for_emulator(target := Target(host_cpu(), cuda, sm)):
        device = library.tvm_target(target)
    module = Graph(own_design(config, "q0f16", {}, None), device).module()
    (source,) = library.cuda_sources(library.lower(module, device))
    usages = nvrtc.compile_unspilled(source, target)[1]
    assert max(usages[f"{name}_kernel"].registers for name in ("softmax", "cut_to_nucleus")) <= 64


@cache
def hungriest_kernels():
    """The source of the kernels that need the most registers, at the sizes of real models."""
    gated = {"activation": "gelu_tanh", "gated": True}
    layers = [
        Linear(FORMATS[name], 28672, 3584, "float16", None, False, **gated)
        for name in ("q4f16_ft", "q0f16", "q4f16_mix_6", "q4f16_mix_8")
    ]
    heads = Heads("gemma2", 16, 8, 256, window=4096, cap=50.0)
    builder = relax.BlockBuilder()
    with library.tvm_target(Target(host_cpu(), 126, 90)) as device:
        kernels = [*map(linear.kernel, layers), attention_kernel(heads, "prefill", gpu=True)]
        for number, kernel in enumerate([*kernels, sampling.kernel(256_000)]):
            builder.add_func(kernel.with_attr("global_symbol", f"k{number}"), f"k{number}")
    add_metadata(builder, {})
    (source,) = library.cuda_sources(library.lower(builder.finalize(), device))
    return source


@pytest.mark.xdist_group("hungriest")
@pytest.mark.parametrize(("cuda", "sm"), [(126, 75), (126, 87), (126, 90), (130, 121)])
def test_the_hungriest_kernels_spill_nothing_from_turing_to_blackwell(cuda, sm):
    usages = nvrtc.BY_MAJOR[cuda // 10].compile(hungriest_kernels(), sm)[1]
    assert [usage.spilled_bytes for usage in usages.values()] == [0] * 11


def hungry(threads, values):
    return b"""extern "C" __global__ void __launch_bounds__(%d) hungry(float* x, int n) {
      constexpr int count = %d;
      float held[count];
      _Pragma("unroll") for (int i = 0; i < count; i++) held[i] = x[i + threadIdx.x];
      while (n--)
        _Pragma("unroll") for (int i = 0; i < count; i++) held[i] *= held[(i + 1) %% count];
      _Pragma("unroll") for (int i = 0; i < count; i++) x[i + threadIdx.x] = held[i];
    }""" % (threads, values)


@pytest.mark.parametrize(("cuda", "sm"), [(126, 87), (130, 110)])
def test_a_kernel_that_spills_registers_is_refused_by_name(cuda, sm):
    target = Target(host_cpu(), cuda, sm)
    usage = nvrtc.compile_unspilled(hungry(128, 100), target)[1]["hungry"]
    assert (usage.registers > 100, usage.spilled_bytes) == (True, 0)
    with pytest.raises(KilnError, match=rf"On {target}, hungry would spill \d+ bytes"):
        nvrtc.compile_cubin(hungry(1024, 100), target)
