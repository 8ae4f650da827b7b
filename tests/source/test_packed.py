"""FP8, AWQ and compressed-tensors sources, against transformers and compressed-tensors."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from safetensors.torch import load_file, save_file

from modelkiln._util.tensors import blocks
from modelkiln.errors import InputError
from modelkiln.reference.pretrained import lay_out
from modelkiln.source import open_source
from modelkiln.source.packed import awq
from modelkiln.source.packed.layer import Checkpoint
from modelkiln.store.index import read_index
from support import task, write_manifest
from support.adapters import train_lora
from support.delivery import deliver, measuring, offer_library, plan, refusal
from support.models import converted, edit_json, shard_bytes, write_model
from support.packed import (
    edit_settings,
    edit_torch,
    group,
    write_awq,
    write_compressed,
    write_fp8,
)
from support.reference import short_answers

UP = "model.layers.0.mlp.up_proj"
PACKED = "pack-quantized"
W4 = group(PACKED, num_bits=4, group_size=32)
W4_ZEROS = group(PACKED, num_bits=4, group_size=32, symmetric=False)


def floats_of_the_checks(folder):
    """The source as a build's checks give it to transformers."""
    view = Path(tempfile.mkdtemp(dir=folder))
    with measuring():
        laid = lay_out(open_source(str(folder)), view, weights=True).model
    return {k: t for path in laid.glob("*.safetensors") for k, t in load_file(path).items()}


def assert_reads(folder, expected):
    """Both the converter and the checks read these weights, bit for bit."""
    tensors, checked = open_source(str(folder)).tensors(), floats_of_the_checks(folder)
    assert expected
    for name, matrix in expected.items():
        assert (tensors[name].shape, f"torch.{tensors[name].dtype}") == (
            matrix.shape,
            str(matrix.dtype),
        )
        cuts = [0, 3, 4, min(37, len(matrix) - 1), len(matrix)]
        ours = np.concatenate(list(map(tensors[name].rows, cuts, cuts[1:]))).astype(np.float32)
        assert np.array_equal(ours, matrix.float()), name
        assert torch.equal(checked[name], matrix), name


def projections(tensors):
    return {name: t for name, t in tensors.items() if name.endswith("proj.weight")}


@pytest.mark.parametrize("block", [(32, 64), None])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma3"])
def test_fp8_converts_to_the_bytes_of_the_model_that_transformers_loads(tmp_path, family, block):
    source = write_fp8(tmp_path / "fp8", family, block)
    dtype = getattr(torch, Checkpoint(open_source(str(source)).headers()).dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    floats = write_model(tmp_path / "floats", family)
    loaded = {name: t.data.contiguous() for name, t in model.named_parameters()}
    save_file(loaded, floats / "model.safetensors")
    for folder in (source, floats):
        converted(folder, "q0f16", folder / "output")
    assert shard_bytes(source / "output") == shard_bytes(floats / "output")
    assert_reads(source, projections(floats_of_the_checks(source)))


@pytest.mark.parametrize(
    ("block", "scale", "settings"),
    [
        ((48, 96), "weight_scale_inv", {}),
        ((1, 32), "weight_scale_inv", {}),
        ("channel", "weight_scale", {"quant_method": "fbgemm_fp8"}),
    ],
)
def test_fp8_blocks_may_be_cut_short_or_be_whole_rows(tmp_path, block, scale, settings):
    stored = load_file(
        write_fp8(tmp_path, "llama3", block, scale, **settings) / "model.safetensors"
    )
    dtype = stored["model.norm.weight"].dtype
    size = (1, 1024) if block == "channel" else block
    judge = FP8BlockDequantizer([], ["re:.*proj"], size, dtype, scale)
    assert_reads(tmp_path, projections(judge.process(stored)))


@pytest.mark.parametrize("group_size", [32, -1])
def test_awq_reads_as_compressed_tensors_converts_it(tmp_path, group_size):
    source = write_awq(tmp_path, "qwen2", group_size)
    assert_reads(source, projections(floats_of_the_checks(source)))


def test_a_pytorch_file_of_awq_is_read_too(tmp_path):
    expected = projections(floats_of_the_checks(write_awq(tmp_path / "safe")))
    stored = write_awq(tmp_path / "pickled") / "model.safetensors"
    torch.save(load_file(stored), stored.with_name("pytorch_model.bin"))
    stored.unlink()
    assert_reads(stored.parent, expected)


FP8 = {"type": "float"}
SCHEMES = {
    "W4A16": [W4],
    "W4A16 with zero points": [W4_ZEROS],
    "W8A16 by channel": [group(PACKED, strategy="channel", symmetric=False)],
    "W8A8": [group("int-quantized", strategy="channel")],
    "naive": [group("naive-quantized", num_bits=4, group_size=64, symmetric=False)],
    "FP8 by tensor": [group("float-quantized", **FP8) | {"input_activations": FP8}],
    "FP8 by channel": [group("float-quantized", **FP8, strategy="channel")],
    "FP8 by block": [group("float-quantized", **FP8, strategy="block", block_structure=[48, 96])],
    "mixed": [
        W4,
        group(PACKED, "re:.*mlp", group_size=16),
        group("float-quantized", UP, **FP8),
        group(PACKED, "Embedding", strategy="channel"),
    ],
}


@pytest.mark.filterwarnings("ignore:.*not evenly divisible")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_reads_as_the_library_decompresses_it(tmp_path, scheme):
    ignore = ["lm_head", r"re:.*\.1\.self_attn"]
    expected = write_compressed(tmp_path, *SCHEMES[scheme], ignore=ignore, kv_cache_scheme=FP8)
    assert "model.layers.0.self_attn.k_scale" in open_source(str(tmp_path)).headers()
    assert_reads(tmp_path, expected)
    converted(tmp_path, "q0f16", tmp_path / "output")  # which refuses any tensor that is left over


def test_activation_order_scatters_a_groups_inputs(tmp_path):
    expected = write_compressed(tmp_path, W4_ZEROS)
    matrix = expected[f"{UP}.weight"]
    words = torch.randperm(matrix.shape[1] // 8)
    inputs = (8 * words[:, None] + torch.arange(8)).flatten()

    def scatter(tensors):
        tensors[f"{UP}.weight_packed"] = tensors[f"{UP}.weight_packed"][:, words].contiguous()
        tensors[f"{UP}.weight_g_idx"] = (inputs // 32).int()

    edit_torch(tmp_path, scatter)
    assert_reads(tmp_path, expected | {f"{UP}.weight": matrix[:, inputs]})


def test_targets_name_a_model_with_images_as_transformers_loads_it(tmp_path):
    write_fp8(tmp_path, "gemma3", "channel", "weight_scale")
    expected = projections(floats_of_the_checks(tmp_path))
    layers = group("float-quantized", r"re:model\.language_model\.", **FP8, strategy="channel")
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": layers}}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert any(name.startswith("language_model.model.") for name in expected)
    assert_reads(tmp_path, expected)


def test_reading_a_layer_takes_a_small_part_of_its_size(tmp_path):
    outputs, inputs = 16384, 1024
    parts = {
        "qweight": torch.ones(inputs, outputs // 8, dtype=torch.int32),
        "qzeros": torch.zeros(8, outputs // 8, dtype=torch.int32),
        "scales": torch.ones(8, outputs).half(),
    }
    edit_torch(
        write_awq(tmp_path, group_size=128),
        lambda t: t.update({f"big.{p}": v for p, v in parts.items()}),
    )
    layer = open_source(str(tmp_path)).tensors()["big.weight"]
    tracemalloc.start()
    total = sum(block.sum() for block in blocks(layer))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total, peak < 4 * outputs * inputs / 8) == (outputs * inputs / 8, True)


def compressed(form=PACKED, **weights):
    groups = {"group_0": group(None, **weights)}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq", "version": "GEMV"}, "version is 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "only GEMM"),
        ({"quant_method": "awq", "bits": 8}, "bits is 8"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size.1 is 0"),
        ({"quant_method": "mxfp4"}, "quantized with mxfp4"),
        (compressed("nvfp4-pack-quantized", strategy="tensor_group"), "nvfp4-pack-quantized"),
        (compressed("dense"), "the format dense"),
        (compressed(num_bits=3), "num_bits is 3"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"R4": {}}}}, "has transforms"),
    ],
    ids=range(10),
)
def test_what_is_not_read_is_refused_before_any_download(
    tmp_path, folder_store, hub, settings, cause
):
    edit_json(write_model(tmp_path / "source") / "config.json", quantization_config=settings)
    hub.push("org/model", tmp_path / "source")
    why = refusal(write_manifest(tmp_path, task("HF://org/model")), folder_store)
    assert cause in why
    assert "Use the base model" in why
    assert "model.safetensors" not in hub.downloads


def first_group(**changes):
    return lambda settings: settings["config_groups"]["group_0"]["weights"].update(changes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (first_group(group_size=64), r"weight_scale is \(\d+, \d+\), and its format calls for"),
        (first_group(symmetric=False), "weight_zero_point is missing"),
        (first_group(actorder="group"), "weight_g_idx is missing"),
        (first_group(num_bits=8, group_size=16), "in 8 bits, and its weight_shape is"),
        (lambda s: s["config_groups"]["group_0"].update(targets=[UP]), "no config group targets"),
        (lambda s: s["config_groups"]["group_0"].update(targets=["re:("]), "targets.0 is 're:"),
    ],
    ids=range(6),
)
def test_settings_that_are_not_the_tensors_are_refused(tmp_path, change, cause):
    write_compressed(tmp_path, W4)
    edit_settings(tmp_path, change)
    with pytest.raises(InputError, match=cause):
        open_source(str(tmp_path)).tensors()[f"{UP}.weight"].rows(0, 1)


def test_fp8_without_its_scale_is_refused_from_the_headers(tmp_path, folder_store, hub):
    edit_torch(write_fp8(tmp_path / "source"), lambda t: t.pop(f"{UP}.weight_scale_inv"))
    hub.push("org/model", tmp_path / "source")
    why = refusal(write_manifest(tmp_path, task("HF://org/model")), folder_store)
    assert f"{UP}.weight is FP8 with no scale" in why
    assert "model.safetensors" not in hub.downloads


def test_a_quantized_cache_alone_does_not_mark_the_weights(tmp_path, folder_store):
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8}
    edit_json(write_model(tmp_path / "source") / "config.json", quantization_config=settings)
    (decision,) = plan(write_manifest(tmp_path, task("source")), folder_store).decisions
    assert not decision.job.conversions[0].weights.quantized_twice


def test_a_pod_has_room_for_the_checks_copy_in_floats(tmp_path, folder_store):
    def disk(source):
        (decision,) = plan(write_manifest(tmp_path, task(source)), folder_store).decisions
        return decision.job.stages[0].disk_bytes

    floats = write_model(tmp_path / "floats")
    assert disk(write_awq(tmp_path / "awq")) > disk(floats)


def build(folder, store, **more):
    path = write_manifest(folder, task("source", quality={"max_kl": 1000}, **more))
    with measuring(), short_answers():
        offer_library(path, store)
        return deliver(path, store).outcomes[0]


def test_a_build_is_held_to_transformers_and_marked_as_quantized_twice(tmp_path, folder_store):
    train_lora(write_model(tmp_path / "base"), tmp_path / "adapter")
    write_fp8(tmp_path / "source")
    outcome = build(tmp_path, folder_store, adapter="adapter")
    assert outcome.result == "built", outcome.detail
    entry = read_index(folder_store).models[outcome.name]
    assert entry.weights.quantized_twice
    assert entry.checks.quality.source_read_by == "transformers"


def test_a_build_that_misreads_the_packing_is_stopped(tmp_path, folder_store, monkeypatch):
    write_awq(tmp_path / "source")
    monkeypatch.setattr(awq, "_PLACES", tuple(range(8)))
    assert "differs by more than q4f16_1 rounds" in build(tmp_path, folder_store).detail
