import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from modelkiln.errors import InputError
from modelkiln.kit.models import tensors_for
from modelkiln.runtime.engine.model import Model
from modelkiln.source import open_source
from modelkiln.store.index import read_index
from support import CPU, DATA, THREADS, task, write_manifest
from support.delivery import deliver, refusal
from support.models import edit_json, edit_tensors, write_model, write_tokenizer


def words(values, bits):
    """Pack along the first axis, one value at a time, as the format is described."""
    packed = np.zeros((len(values) * bits // 32, *values.shape[1:]), np.uint32)
    for number, row in enumerate(values.astype(np.uint32)):
        packed[number * bits // 32] |= row << np.uint32(number * bits % 32)
    return packed.view(np.int32)


def write_gptq(folder, bits, group_size, act_order, layout, **changes):
    """Returns the matrices that the checkpoint stands for."""
    config = open_source(str(write_model(folder, "llama3", **changes))).config
    tensors, meant, random = tensors_for(config), {}, np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        outputs, inputs = tensors.pop(name).shape
        groups = np.arange(inputs) // (group_size if group_size > 0 else inputs)
        groups = random.permutation(groups) if act_order else groups
        codes = random.integers(0, 2**bits, (inputs, outputs))
        zeros = random.integers(
            2 ** (bits - 1) - 2, 2 ** (bits - 1) + 2, (groups.max() + 1, outputs)
        )
        scales = (random.uniform(0.1, 0.3, zeros.shape) / 2**bits).astype(np.float16)
        meant[name] = np.stack(
            [(codes[k] - zeros[g]) * scales[g].astype(float) for k, g in enumerate(groups)], 1
        )
        module = name.removesuffix(".weight")
        tensors[f"{module}.qweight"] = words(codes, bits)
        tensors[f"{module}.qzeros"] = words(zeros.T - (layout == "gptq"), bits).T.copy()
        tensors[f"{module}.scales"] = scales
        if act_order:
            tensors[f"{module}.g_idx"] = groups.astype(np.int32)
    save_file(tensors, folder / "model.safetensors")
    settings = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "desc_act": act_order,
    }
    edit_json(folder / "config.json", quantization_config=settings | {"checkpoint_format": layout})
    return meant


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 96, -1])
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
def test_gptq_layers_read_as_the_matrices_they_stand_for(
    tmp_path, bits, group_size, act_order, layout
):
    meant = write_gptq(tmp_path, bits, group_size, act_order, layout)
    tensors = open_source(str(tmp_path)).tensors()
    for name, matrix in meant.items():
        assert tensors[name].shape == matrix.shape
        assert np.array_equal(tensors[name].rows(12, 60), matrix[12:60])


def test_act_order_without_its_order_is_refused(tmp_path):
    write_gptq(tmp_path, 4, 32, True, "gptq")
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.g_idx"))
    with pytest.raises(InputError, match=r"up_proj\.g_idx is missing"):
        open_source(str(tmp_path)).tensors()


def test_a_gptq_model_with_dummy_tokens_builds_and_never_samples_them(tmp_path, folder_store):
    source = tmp_path / "source"
    write_gptq(source, 4, 128, True, "gptq", vocab_size=152064)
    write_tokenizer(source, size=151851)
    shutil.copy(DATA / "added_tokens.json", source)
    (outcome,) = deliver(
        write_manifest(tmp_path, task(source, quantization="q4f16_ft")), folder_store
    ).outcomes
    assert outcome.result == "built", outcome.detail
    entry = read_index(folder_store).models[outcome.name]
    assert entry.weights.quantized_twice
    folder = folder_store.root / entry.prefix
    model, logits = (
        Model(folder, folder / f"{CPU}.so", threads=THREADS),
        np.zeros(152064, np.float32),
    )
    logits[151850], logits[151851:] = 40, 90
    assert model.top(logits) == 151850


@pytest.mark.parametrize(
    "settings",
    [{"quant_method": "hqq"}, {"load_in_4bit": True}, {"quant_method": "gptq", "bits": 3}],
)
def test_other_quantized_sources_are_refused_at_planning(tmp_path, folder_store, settings):
    edit_json(write_model(tmp_path / "source") / "config.json", quantization_config=settings)
    assert "Use the base model" in refusal(write_manifest(tmp_path, task("source")), folder_store)
