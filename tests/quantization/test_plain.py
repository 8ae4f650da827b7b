import hashlib
import json

import numpy as np
import pytest

from modelkiln.weights.shards import SHARD_BYTES
from support import kiln
from support.models import (
    MLC_CASES,
    SMOLLM,
    case,
    converted,
    edit_tensors,
    shard_bytes,
    write_model,
)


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


@pytest.mark.parametrize("name", MLC_CASES)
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
