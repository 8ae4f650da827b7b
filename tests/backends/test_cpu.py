import numpy as np
import pytest

from modelkiln.backends import memory
from modelkiln.backends.native.compiler import compile_library
from modelkiln.checks.smoke import relative_error
from modelkiln.errors import CheckError
from modelkiln.runtime.model import Model
from modelkiln.targets import Target
from support import CPU, THREADS, engine, reference
from support.models import CASES, case, converted, write_model

IDS = case("llama3")["reference"]["input_ids"]


def built(folder, name, quantization, limits=None, **changes):
    source = write_model(folder / "source", name, **changes)
    design = converted(source, quantization, folder, active=engine.ACTIVE, **(limits or {}))
    compile_library(design, Target.parse(CPU), folder / "library.so", THREADS)
    return design, Model(folder, folder / "library.so", threads=THREADS, sequences=4)


def through_prefill_and_decode(model, ids):
    model.prefill(ids[:30])
    model.prefill(ids[30:-5])
    return [model.decode(token) for token in ids[-5:]][-1]


@pytest.mark.parametrize("name", CASES)
def test_each_family_computes_what_transformers_does(tmp_path, name):
    _, model = built(tmp_path, name, "q0f16")
    expected = case(name)["reference"]
    logits = through_prefill_and_decode(model, expected["input_ids"])
    assert relative_error(logits, np.array(expected["last_logits"])) < 0.01


@pytest.mark.parametrize(
    ("name", "quantization", "changes"),
    [
        ("llama2", "q4f16_ft", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama3", "q4f16_1", {"vocab_size": 509, "intermediate_size": 200}),
        ("gpt_neox", "q4f16_ft", {"use_parallel_residual": False}),
        ("gemma2", "q4f16_0", {"attn_logit_softcapping": None}),
        ("gpt2", "q3f16_1", {"scale_attn_by_inverse_layer_idx": True}),
        (
            "qwen2",
            "q4f32_1",
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 128,
                }
            },
        ),
        ("llama3", "q0f32", {}),
    ],
)
def test_a_library_computes_what_its_own_weights_do_in_float32(
    tmp_path, name, quantization, changes
):
    design, model = built(tmp_path, name, quantization, **changes)
    ids = [token % 500 for token in IDS]
    expected = reference.logits(
        reference.dequantized_model(tmp_path / "source", tmp_path, design), ids
    )[-1]
    assert relative_error(through_prefill_and_decode(model, ids), expected) < 0.01


def test_a_long_context_takes_longropes_long_factors(tmp_path):
    _, model = built(
        tmp_path, "phi3", "q0f16", {"context_window_size": 512, "prefill_chunk_size": 64}
    )
    ids = IDS * 4
    expected = reference.logits(reference.source_model(tmp_path / "source"), ids)[-1]
    assert relative_error(through_prefill_and_decode(model, ids), expected) < 0.01


@pytest.mark.xdist_group("contract")
class TestEngineContract:
    @pytest.fixture(scope="class")
    @staticmethod
    def made(tmp_path_factory):
        return built(tmp_path_factory.mktemp("library"), "llama3", "q4f16_ft")

    def test_batched_calls_agree_with_single_ones(self, made):
        engine.check_batches(made[1])

    def test_the_logit_functions(self, made):
        engine.check_logit_functions(made[1])

    def test_the_metadata_describes_the_library(self, made):
        design, model = made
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
        expected = case("llama3")["weights"]["q4f16_ft"]
        assert {p["name"]: [p["dtype"], p["shape"]] for p in metadata["params"]} == {
            k: v[:2] for k, v in expected.items()
        }
        assert metadata["memory_usage"] == {
            "batch_prefill": memory.scratch(design.decoder, "float16", design.limits)
        }
        first, second = (model.vm["alloc_embedding_tensor"]() for _ in range(2))
        assert tuple(first.shape) == (metadata["prefill_chunk_size"], 128)
        assert first.data_ptr() != second.data_ptr()

    def test_logits_that_are_not_finite_are_an_error(self, made):
        with pytest.raises(CheckError, match="not finite"):
            made[1].sample(np.full(512, np.nan), 0, None)
