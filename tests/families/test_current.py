"""The models of current.json, at their real sizes."""

import hashlib
import json
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from modelkiln import families
from modelkiln.backends import cubin
from modelkiln.kit.models import noise
from modelkiln.manifest import load_manifest
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.weights.kernels import Kernels
from support import DATA, KILN, ROOT, kiln, tool

BUILDS = load_manifest(ROOT / "include" / "manifests" / "current.json").builds
BILLIONS = {
    "Qwen3-0.6B": 0.596,
    "Qwen3-30B-A3B": 30.532,
    "Mistral-7B-Instruct-v0.3": 7.248,
    "gemma-3-1b-it": 1.0,
    "gemma-3-4b-it": 3.88,
    "Qwen3.5-0.8B": 0.752,
    "LFM2-350M": 0.354,
    "LFM3-1.7B": 1.729,
    "gemma-4-E2B-it": 4.629,
    "Ministral-3-3B-Instruct-2512": 3.429,
    "SmolLM3-3B": 3.075,
    "Phi-4-mini-instruct": 3.836,
    "DeepSeek-R1-Distill-Qwen-1.5B": 1.777,
}
"""Their published sizes, less a vision tower."""


def real_config(model_id):
    return json.loads((DATA / "configs" / f"{model_id}.json").read_text())["config"]


@pytest.mark.parametrize("build", BUILDS, ids=lambda build: build.model_id)
def test_each_is_read_whole_and_compiles_for_orin(tmp_path, build):
    tool("aarch64-linux-gnu-gcc")
    config, (choice,) = real_config(build.model_id), build.targets
    weights = sum(np.prod(param.shape) for param in families.describe(config).params())
    assert (round(weights / 1e9, 3), families.warning(config)) == (BILLIONS[build.model_id], None)

    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"quantization": build.quantization, "target": choice.target}
    options |= build.overrides.given() | {"output": tmp_path / "orin.so"}
    kiln("compile", tmp_path, *(f"--{k.replace('_', '-')}={v}" for k, v in options.items()))
    data = (tmp_path / "orin.so").read_bytes()
    assert (cubin.library_cpu(data), cubin.machine_code(data)) == ("aarch64", {87})


def test_the_tensors_that_we_look_for_are_those_of_the_real_qwen3_moe_checkpoint():
    params = families.describe(real_config("Qwen3-30B-A3B")).params()
    names = sorted(name for param in params for name in param.sources)
    digest = hashlib.sha256("\n".join(names).encode()).hexdigest()
    assert (len(names), digest[:16]) == (18867, "2dc20e7e2721e2db")


def test_a_full_size_layer_of_experts_converts_in_the_memory_of_a_sixteenth_of_it(tmp_path):
    def peak(experts):
        source, output = tmp_path / f"source-{experts}", tmp_path / f"weights-{experts}"
        config = real_config("Qwen3-30B-A3B")
        config |= {"num_hidden_layers": 1, "vocab_size": 512, "num_experts": experts}
        source.mkdir()
        (source / "config.json").write_text(json.dumps(config))
        tensors = {}
        for param in families.describe(config).params():
            values = noise(param.name, (max(param.sources.values()), *param.shape[1:]))
            tensors |= {name: values[:rows] for name, rows in param.sources.items()}
        save_file(tensors, source / "model.safetensors")
        command = [*KILN, "convert", source, "--quantization=q4f16_1", "--output", output]
        # A child's peak counts that of the process it was forked from, so a small one starts it.
        report = subprocess.check_output([KILN[0], "-c", PEAK, *command])
        (source / "model.safetensors").unlink()
        stored = read_shards(output)["model.layers.0.mlp.moe_gate_up_proj.q_weight"]
        assert stored.shape == (experts, 1536, 256)
        return int(report.split()[-1]) * 1024

    Kernels(load_settings().cache)  # compiling them would count in the first peak
    few, whole = peak(8), peak(128)
    assert whole < few + 30e6, "the layer has 1,246 MB"


PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
