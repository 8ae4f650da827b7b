import copy
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from transformers.models.llama.modeling_llama import LlamaMLP

from modelkiln.backends import memory
from modelkiln.backends.native import library
from modelkiln.backends.native.graph.encoder import EncoderGraph
from modelkiln.backends.native.graph.functions import Graph
from modelkiln.errors import CheckError
from modelkiln.families.layer import Mlp
from modelkiln.kit import checks
from modelkiln.kit.models import LIMITS, design_of
from modelkiln.quantization.plain import convert
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.vm import shape_of
from modelkiln.runtime.probe import relative_error
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.targets import Target
from modelkiln.tir import relax
from modelkiln.weights.design import own_design
from modelkiln.weights.formats import main_format
from support import CPU, DATA, THREADS, reference
from support.libraries import shared_library
from support.models import case, write_model
from support.shapes import SHAPES, prepare

IDS = [token % 500 for token in case("llama3")["reference"]["input_ids"]] * 4
TOLERANCE = {"float16": 0.003, "float32": 0.00001}
"""The worst errors are 0.0012 and 0.000001."""


def load(folder):
    return Model(folder, folder / "cpu.so", threads=THREADS, sequences=4)


def error(model, expected):
    """Through a first prefill, a later one in chunks, and decoding."""
    model.prefill(IDS[:30])
    model.prefill(IDS[30:-5])
    logits = [model.decode(token) for token in IDS[-5:]][-1]
    return relative_error(logits, reference.logits(expected, IDS)[-1])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_library_computes_what_transformers_does_with_its_weights(tmp_path, shape):
    design = prepare(tmp_path, shape)
    expected = reference.dequantized_model(tmp_path / "source", tmp_path, design)
    assert error(load(tmp_path), expected) < TOLERANCE[main_format(design.quantization).dtype]


def test_layers_that_differ_are_each_converted_and_computed_as_they_are(tmp_path):
    source = write_model(
        tmp_path / "source", "llama2", rope_scaling={"type": "linear", "factor": 4}
    )
    expected = reference.source_model(source)
    config = copy.copy(expected.config)
    config.intermediate_size, config.hidden_act = 72, "gelu"
    torch.manual_seed(0)
    expected.model.layers[1].mlp = LlamaMLP(config).bfloat16().float()
    expected.model.layers[1].self_attn.scaling = 0.3
    save_model(expected, source / "model.safetensors")

    opened = open_source(str(source))
    design = own_design(opened.config, "q0f32", LIMITS, None)
    first, second = design.transformer.layers
    attention, mlp = replace(second.attention, scale=0.3), Mlp(intermediate=72, activation="gelu")
    layers = (first, replace(second, mixer=attention, mlp=mlp))
    design = replace(design, transformer=replace(design.transformer, layers=layers))
    convert(design.transformer, opened.tensors(), "q0f32", tmp_path, load_settings())
    shared_library(design, Target.parse(CPU), tmp_path / "cpu.so")
    assert error(load(tmp_path), expected) < TOLERANCE["float32"]


def planned_bytes(design, graph=Graph, functions=("batch_prefill", "layers")):
    """What TVM's own planner sets aside for a function, and for those that it calls."""
    target = library.tvm_target(Target.parse(CPU))
    module, passes = graph(design, target).module(), relax.transform
    for step in (
        passes.ToNonDataflow,
        passes.RemovePurityChecking,
        passes.CallTIRRewrite,
        passes.StaticPlanBlockMemory,
    ):
        module = step()(module)
    names = [own.name_hint for own in module.functions]
    called = (f"{name}_with_state" if f"{name}_with_state" in names else name for name in functions)
    script = "".join(module[name].script() for name in called)
    sizes = re.findall(r"alloc_storage\(R\.shape\(\[(\w+)", script)
    return sum(map(int, sizes))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_declared_memory_covers_what_is_allocated_with_little_to_spare(tmp_path, shape):
    design = prepare(tmp_path, shape)
    declared = load(tmp_path).metadata["memory_usage"]["batch_prefill"]
    of_the_base = memory.scratch(replace(design, lora=False), lean=True)  # only a GPU needs more
    assert of_the_base / 2 < planned_bytes(design) <= of_the_base <= declared
    assert declared == memory.scratch(design, lean=True)


@pytest.mark.parametrize("name", ["bert-q4f16_1", "xlm-roberta-q0f16", "gemma2-q0f16"])
def test_an_encoders_declared_memory_covers_what_is_allocated(name):
    declared = memory.encoder_scratch(design := design_of(name))
    assert declared / 3 < planned_bytes(design, EncoderGraph, ["encode"]) <= declared


@pytest.mark.parametrize("path", sorted(DATA.glob("configs/*.json")), ids=lambda path: path.stem)
def test_a_real_model_declares_at_most_a_third_more_than_it_needs(path):
    design = own_design(json.loads(path.read_text())["config"], "q4f16_1", {}, None)
    design = replace(
        design, transformer=replace(design.transformer, layers=design.transformer.layers[:6])
    )
    assert 1 <= memory.scratch(design, lean=True) / planned_bytes(design) < 4 / 3


class TestEngineContract:
    @pytest.fixture
    def made(self, tmp_path):
        return prepare(tmp_path, "llama3-q4f16_1"), load(tmp_path)

    def test_batched_calls_agree_with_single_ones(self, made):
        checks.check_batches(made[1], checks.steps(made[1]))

    def test_the_logit_functions(self, made):
        checks.check_logit_functions(made[1])

    def test_the_metadata_describes_the_library(self, made):
        model = made[1]
        metadata = model.metadata
        assert metadata["kv_cache"] == {
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 64,
        }
        assert (
            metadata["sliding_window_size"],
            metadata["attention_sink_size"],
            metadata["tensor_parallel_shards"],
        ) == (-1, -1, 1)
        expected = case("llama3")["weights"]["q4f16_1"]
        assert {p["name"]: [p["dtype"], p["shape"]] for p in metadata["params"]} == {
            k: v[:2] for k, v in expected.items()
        }
        first, second = (model.vm["alloc_embedding_tensor"]() for _ in range(2))
        assert shape_of(first) == (metadata["prefill_chunk_size"], 128)
        assert first.fields("P") != second.fields("P")

    def test_logits_that_are_not_finite_are_an_error(self, made):
        with pytest.raises(CheckError, match="not finite"):
            made[1].top(np.full(512, np.nan))
