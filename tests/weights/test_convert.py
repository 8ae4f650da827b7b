import hashlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkiln.backends.chat_config import own_chat_config
from modelkiln.errors import InputError
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.weights.design import own_design
from modelkiln.weights.formats import QUANTIZATIONS, format_of
from modelkiln.weights.kernels import Kernels
from modelkiln.weights.packing import pack, read_rows, unpack
from modelkiln.weights.shards import SHARD_BYTES
from support import kiln
from support.models import CASES, SMOLLM, case, converted, edit_tensors, shard_bytes, write_model

PACKED = st.sampled_from([form for form in QUANTIZATIONS.values() if form.bits])


def digests(folder):
    found = {}
    for shard in json.loads((folder / "tensor-cache.json").read_text())["records"]:
        data = (folder / shard["dataPath"]).read_bytes()
        assert len(data) == shard["nbytes"]
        assert len(data) <= SHARD_BYTES or len(shard["records"]) == 1
        for record in shard["records"]:
            stored = data[record["byteOffset"] :][: record["nbytes"]]
            found[record["name"]] = [
                record["dtype"],
                record["shape"],
                hashlib.sha256(stored).hexdigest()[:16],
            ]
    return found


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("threads", [1, 5])
def test_every_tensor_is_what_mlc_llm_writes(tmp_path, monkeypatch, name, threads):
    monkeypatch.setenv("KILN_THREADS", str(threads))
    if threads > 1:  # many blocks to a tensor, and some that span two source tensors
        monkeypatch.setattr("modelkiln.quantization.plain._BLOCK", 3000)
        monkeypatch.setattr("modelkiln.quantization.plain._TRANSPOSED_BLOCK", 3000)
    source = write_model(tmp_path / "source", name)
    for quantization, expected in case(name)["weights"].items():
        converted(source, quantization, tmp_path / quantization)
        assert digests(tmp_path / quantization) == expected, quantization


@pytest.mark.parametrize("quantization", ["q4f16_ft", "q4f16_1"])
def test_a_real_model_is_what_mlc_llm_writes(tmp_path, quantization):
    kiln("convert", SMOLLM, "--quantization", quantization, "--output", tmp_path)
    assert digests(tmp_path) == case("SmolLM2-135M-Instruct")["weights"][quantization]
    assert (tmp_path / "ndarray-cache.json").read_bytes() == (
        tmp_path / "tensor-cache.json"
    ).read_bytes()


@pytest.mark.parametrize("name", CASES)
def test_the_chat_config_is_what_mlc_llm_writes(name):
    config, expected = case(name)["config"], case(name)["chat_config"]
    if name == "phi3":
        # The one deliberate difference: by default, LongRoPE stays within its short factors.
        for section in (expected, expected["model_config"]):
            section |= {"context_window_size": 128, "prefill_chunk_size": 128}
    made = own_chat_config(own_design(config, "q0f16", {}, None), {}, config)
    assert made == expected | {"quantization": "q0f16"}


def test_a_real_models_chat_config_is_what_mlc_llm_writes(tmp_path):
    source = open_source(SMOLLM)
    vocabulary = read_vocabulary(source, source.config["vocab_size"])
    design = own_design(source.config, "q0f16", {}, vocabulary.active_size)
    made = own_chat_config(design, {}, source.read_json("generation_config.json"), source.config)
    made["tokenizer_files"] = vocabulary.write(source, tmp_path)
    assert made == case("SmolLM2-135M-Instruct")["chat_config"] | {"quantization": "q0f16"}


@given(PACKED, st.integers(1, 3), st.integers(1, 200), st.integers(0, 2**32))
def test_packing_round_trips(form, fours, columns, seed):
    columns = -(-columns // 64) * 64 if form.layout == "ft" else columns
    codes = np.random.default_rng(seed).integers(0, 2**form.bits, (4 * fours, columns), np.uint8)
    assert np.array_equal(unpack(pack(codes, form), form, columns), codes)


@given(PACKED, st.integers(1, 200), st.integers(-26, 13), st.integers(0, 2**32))
def test_the_kernels_round_as_numpy_does_in_the_models_dtype(form, columns, exponent, seed):
    columns = -(-columns // 64) * 64 if form.layout == "ft" else columns
    values = (np.random.default_rng(seed).standard_normal((4, columns)) * 2.0**exponent).astype(
        form.dtype
    )
    values[1] = 0
    size, kind = columns if form.layout == "ft" else form.run, values.dtype.type
    groups = np.pad(values, ((0, 0), (0, -columns % size))).reshape(4, -1, size)
    scales = np.abs(groups).max(2) / kind(form.largest)
    with np.errstate(all="ignore"):
        ratio = groups / scales[..., None]
    codes = np.rint(ratio) + form.zero if form.layout == "ft" else np.rint(ratio + kind(form.zero))
    codes = np.nan_to_num(codes).clip(0, form.zero + form.largest).reshape(4, -1)[:, :columns]
    words, found = Kernels(load_settings().cache).quantize(values, form)
    assert np.array_equal(found, scales)
    assert np.array_equal(words, pack(codes.astype(np.uint8), form))


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_rows_of_zeros_read_back_as_zeros(tmp_path, quantization):
    source = write_model(tmp_path / "source")
    names = ("model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight")
    edit_tensors(source, lambda tensors: [tensors[name][4:8].fill(0) for name in names])
    design = converted(source, quantization, tmp_path / "out")
    for param in (p for p in design.decoder.params() if p.name in names):
        rows = read_rows(
            read_shards(tmp_path / "out"), param, format_of(param, quantization), 0, 12
        )
        assert rows.any(axis=1).tolist() == [True] * 4 + [False] * 4 + [True] * 4


def test_sizes_that_ft_cannot_hold_are_refused(tmp_path):
    source = write_model(tmp_path / "source", intermediate_size=96)
    with pytest.raises(InputError, match=r"multiples of 64.*down_proj.*Use q4f16_1"):
        converted(source, "q4f16_ft", tmp_path / "out")


def test_a_failed_conversion_leaves_the_folder_as_it_was(tmp_path):
    source, output = write_model(tmp_path / "source", tokenizer=False), tmp_path / "out"
    kiln("convert", source, "--quantization", "Q0F16", "--output", output)
    (output / "notes.txt").write_text("mine")
    before = sorted(output.iterdir()), shard_bytes(output)
    edit_tensors(source, lambda tensors: tensors["model.norm.weight"].fill(np.nan))
    assert (
        "model.norm.weight holds NaN"
        in kiln("convert", source, "--quantization", "q4f16_1", "--output", output, expect=2).stderr
    )
    assert (sorted(output.iterdir()), shard_bytes(output)) == before
