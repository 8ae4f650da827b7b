import itertools

import numpy as np
import pytest

from modelkiln.quantization.calibrated import Calibrated, layers
from modelkiln.reference import process, texts
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.store.index import read_index
from support import kiln, task, write_manifest
from support.delivery import deliver
from support.models import CASES, converted, shard_bytes, write_model
from support.reference import measure

NAME = "tiny-q4f16_1-MLC"


# A family decides the walk through the layers, and a format the rounding, each without the other.
@pytest.mark.parametrize(
    ("name", "quantization"), list(zip(CASES, itertools.cycle(["q4f16_1", "q4f16_ft"])))
)
def test_calibration_is_closer_to_the_source_in_the_same_layout(tmp_path, name, quantization):
    source, plain, better = (
        write_model(tmp_path / "source", name),
        tmp_path / "plain",
        tmp_path / "better",
    )
    design, opened = converted(source, quantization, plain), open_source(str(source))
    sample = np.random.default_rng(1).integers(0, 512, (8, 120)).tolist()
    better.mkdir()
    layers.calibrate(opened.config, opened.tensors(), quantization, better, sample, load_settings())
    assert (better / "tensor-cache.json").read_bytes() == (plain / "tensor-cache.json").read_bytes()
    assert measure(source, design, better)["kl"] < 0.8 * measure(source, design, plain)["kl"]


def test_calibration_gives_the_same_bytes_each_time_and_reads_the_users_text(tmp_path):
    source, text = write_model(tmp_path / "source"), tmp_path / "mine.txt"
    text.write_text(texts.evaluation(None).content[:1500], "utf-16")
    kiln(
        "convert",
        source,
        "--quantization",
        "q4f16_ft",
        "--output",
        tmp_path / "a",
        "--calibrate",
        "--calibration-text",
        text,
    )
    opened = open_source(str(source))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "isolated", lambda call, _: call())
        for name, file in {"b": text, "c": None}.items():
            (tmp_path / name).mkdir()
            Calibrated(file).write(opened, "q4f16_ft", tmp_path / name, load_settings(), print)
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b") != shard_bytes(tmp_path / "c")


def test_a_manifest_can_ask_for_calibration(tmp_path, folder_store, monkeypatch):
    monkeypatch.setenv("KILN_QUALITY", "true")
    source = write_model(tmp_path / "source")
    (plain,) = deliver(write_manifest(tmp_path, task(source)), folder_store).outcomes
    monkeypatch.setattr(process, "isolated", lambda call, _: call())  # once shows that it works
    (better,) = deliver(
        write_manifest(tmp_path, task(source, calibrate=True)), folder_store
    ).outcomes
    assert better.detail.startswith("calibration changed: make weights; reuse")
    assert better.quality.kl < plain.quality.kl
    assert read_index(folder_store).models[NAME].weights.calibrated
