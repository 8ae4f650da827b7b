import itertools
import logging

import numpy as np
import pytest
import torch

from modelkiln import families
from modelkiln.errors import InputError, KilnError
from modelkiln.quantization.calibrated import WRITTEN, Calibrated, model, progress, self_generation
from modelkiln.quantization.calibrated.model import Calibration, CalibrationSet
from modelkiln.quantization.calibrated.rotation import Rotation, can_rotate
from modelkiln.quantization.calibrated.smoothing import smoothing_scales
from modelkiln.reference import process, texts
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.weights.formats import QUANTIZATIONS
from support import kiln
from support.models import CASES, NEWEST, converted, edit_tensors, shard_bytes, write_model
from support.reference import logits, measure, source_model

SAMPLE = np.random.default_rng(1).integers(0, 512, (8, 120)).tolist()
FAMILIES = [*CASES, *NEWEST]
IN_MLC = [name for name in Calibrated.quantizations if name != "q4f16_mix"]


def calibration(source, output, quantization="q4f16_ft"):
    opened = open_source(str(source))
    output.mkdir(exist_ok=True)
    transformer = families.describe(opened.config)
    return Calibration(transformer, opened.tensors(), quantization, output, load_settings())


# A family decides the walk through the layers, and a format the rounding, each without the other.
@pytest.mark.parametrize(("name", "quantization"), list(zip(FAMILIES, itertools.cycle(IN_MLC))))
def test_calibration_is_closer_to_the_source_in_the_same_layout(tmp_path, name, quantization):
    source, plain, better = write_model(tmp_path / "source", name), tmp_path / "a", tmp_path / "b"
    design = converted(source, quantization, plain)
    calibration(source, better, quantization).run(CalibrationSet(SAMPLE, 256, (1,), 500))
    assert (better / "tensor-cache.json").read_bytes() == (plain / "tensor-cache.json").read_bytes()
    share = measure(source, design, better)["kl"] / measure(source, design, plain)["kl"]
    assert share < {"qwen3": 0.8, "qwen3_5_text": 0.9}.get(name, 0.75)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_change_of_basis_leaves_the_logits_of_transformers(tmp_path, name):
    """A tied table is taken twice here, so that nothing is stretched."""
    source = write_model(tmp_path / "source", name)
    forward = calibration(source, tmp_path / "out").forward
    final = forward.read(None)
    rotate = can_rotate(forward.transformer, final)
    assert rotate == ("gemma" not in name and name != "lfm3")
    rotation = Rotation(forward.transformer, final, rotate=rotate)
    tables = {role: forward.rows(param, 0, 10**6) for role, param in forward.tables.items()}
    inputs = {role: rotation.table(rows, is_head=False) for role, rows in tables.items()}
    ids = torch.tensor([SAMPLE[0]])
    x, batch = forward.embed(inputs, ids), forward.batch(ids)
    for number in range(len(forward.transformer.layers)):
        x = forward.steps(number, rotation.layer(number, forward.read(number)), x, batch)[-1]
    head = rotation.table(tables[forward.head.role], is_head=True)
    ours = forward.final_logits(forward.norm(rotation.final, "final_norm", x[0]) @ head.T)
    theirs = logits(source_model(source), SAMPLE[0])
    assert np.abs(ours.numpy() - theirs).max() < 1e-3


@pytest.mark.parametrize(("gain", "rotated"), [(1.2, True), (0.02, False), (0, False)])
def test_a_tied_model_whose_table_cannot_take_its_last_norm_is_not_rotated(tmp_path, gain, rotated):
    source = write_model(tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors["model.norm.weight"][:4].fill(gain))
    design, made = (
        converted(source, "q4f16_ft", tmp_path / "a"),
        calibration(source, tmp_path / "b"),
    )
    made.run(CalibrationSet(SAMPLE))
    gains = made.stored(next(p for p in made.forward.params if p.role == "final_norm"), 0, 64)
    assert (len(set(gains)) == 1) == rotated
    plain, better = (measure(source, design, tmp_path / name)["kl"] for name in "ab")
    assert better < 0.8 * plain


def test_a_stretch_that_costs_too_much_is_not_made(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(model, "_MAX_STRETCH_KL", 1e-6)
    with caplog.at_level(logging.INFO, "modelkiln"):
        calibration(write_model(tmp_path / "source"), tmp_path / "out").run(CalibrationSet(SAMPLE))
    assert "so it is not" in caplog.text


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "granite", *NEWEST])
def test_the_model_writes_what_it_finds_likely(tmp_path, name):
    source = write_model(tmp_path / "source", name)
    forward = calibration(source, tmp_path / "out").forward
    ids = self_generation.write(
        forward, [1], 500, 1024, progress.Progress("", {"writing": 1}, None)
    )
    assert (ids[:, 0].tolist(), len(ids[:, 1].unique()) > 4, ids.max() < 500) == (
        [1] * 8,
        True,
        True,
    )
    chances = source_model(source)(ids).logits[:, 1:-1, :500].log_softmax(-1)
    surprise = -chances.gather(2, ids[:, 2:, None]).mean()
    entropy, of_any = -(chances.exp() * chances).sum(-1).mean(), -chances.mean()
    assert abs(surprise - entropy) < 0.15 * (of_any - entropy)


def test_smoothing_keeps_inputs_well_inside_float16():
    weights = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    weights[:, :2] *= 10
    peaks = torch.tensor([30_000.0] + [1] * 63)
    factors = smoothing_scales(
        weights, torch.ones(64), peaks, QUANTIZATIONS["q4f16_ft"], torch.clone
    )
    assert (float(factors[0]), bool(factors[1] > 5)) == (1, True)


def test_what_was_stored_wrongly_is_noticed(tmp_path, monkeypatch):
    real = model.packed_rows
    monkeypatch.setattr(model, "packed_rows", lambda codes, *rest: real(codes[::-1], *rest))
    with pytest.raises(KilnError, match="values that q4f16_ft did not keep"):
        calibration(write_model(tmp_path / "source"), tmp_path / "out").run(CalibrationSet(SAMPLE))


def test_a_damaged_checkpoint_is_refused_by_its_tensors_name(tmp_path):
    source = write_model(tmp_path / "source")
    edit_tensors(source, lambda t: t["model.layers.1.mlp.up_proj.weight"][3].fill(np.nan))
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        calibration(source, tmp_path / "out").run(CalibrationSet(SAMPLE))


def test_progress_gives_the_time_left_and_gives_up_early(monkeypatch, caplog):
    clock = iter([0, 5, 60, 0, 110])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    shown = progress.Progress("mine", {"writing": 1, "layers": 3}, 1000)
    with caplog.at_level(logging.INFO, "modelkiln"):
        shown.advance("writing", 0.01)
        shown.advance("writing", 0.99)
    assert caplog.messages == ["mine: writing, 25%, 3 min left"]
    with pytest.raises(KilnError, match=r"would take 3\.1 h at its pace here, and has 17 min"):
        progress.Progress("mine", {"layers": 1}, 1000).advance("layers", 0.01)


def test_calibration_gives_the_same_bytes_each_time_and_reads_the_users_text(tmp_path, monkeypatch):
    source, text = write_model(tmp_path / "source"), tmp_path / "mine.txt"
    text.write_text(texts.evaluation(None).content[:1500], "utf-16")
    options = ["--quantization", "q4f16_ft", "--output", tmp_path / "a", "--calibration-text", text]
    assert (
        "calibrating: to rotate it"
        in kiln("convert", source, *options, KILN_CALIBRATION="light").stderr
    )
    monkeypatch.setattr(process, "isolated", lambda call, _: call())
    monkeypatch.setitem(WRITTEN, "full", 256)
    methods = [Calibrated(text), Calibrated(), Calibrated(text, "full"), Calibrated(text, "full")]
    for name, method in zip("bcde", methods, strict=True):
        (tmp_path / name).mkdir()
        method.write(open_source(str(source)), "q4f16_ft", tmp_path / name, load_settings(), print)
    a, b, c, d, e = (shard_bytes(tmp_path / name) for name in "abcde")
    assert c != a == b != d == e
