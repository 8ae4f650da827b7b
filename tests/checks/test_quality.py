import numpy as np
import pytest
import torch

from modelkiln.backends.native.compiler import NativeCompiler
from modelkiln.checks import smoke
from modelkiln.checks.gate import require_quality
from modelkiln.errors import CheckError
from modelkiln.manifest import QualityLimits
from modelkiln.quantization import plain
from modelkiln.quantization.calibrated import Calibrated
from modelkiln.quantization.calibrated import layers as calibration
from modelkiln.reference import compare as quality
from modelkiln.reference import process, texts
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.store.index import read_index
from modelkiln.store.records import Quality
from modelkiln.targets import Target
from support import CPU, kiln, open_store, reference, task, write_manifest
from support.delivery import deliver, plan, refusal, served, this_toolchain
from support.models import CASES, SMOLLM, converted, shard_bytes, write_model

SEQUENCES = np.random.default_rng(0).integers(0, 512, (3, 40)).tolist()
NAME = "tiny-q4f16_1-MLC"


def measure(source, design, folder, sequences=SEQUENCES):
    opened = open_source(str(source))
    return quality.measure(
        opened.config, design, folder, opened.tensors(), sequences, 20, load_settings()
    )


@pytest.mark.parametrize("name", CASES)
def test_the_figures_are_those_of_a_whole_model_run(tmp_path, monkeypatch, name):
    for module in ("layerwise", "compare"):
        monkeypatch.setattr(f"modelkiln.reference.{module}.TABLE_ROWS", 200)
    source = write_model(tmp_path / "source", name)
    design = converted(source, "q4f16_ft", tmp_path)
    figures, probe = measure(source, design, tmp_path)
    ids = torch.tensor(SEQUENCES)
    theirs, ours = (
        m(ids).logits.detach()
        for m in (
            reference.source_model(source),
            reference.dequantized_model(source, tmp_path, design),
        )
    )
    np.testing.assert_allclose(probe, ours[0, 19], atol=1e-4)
    p, q = (logits[:, :-1].flatten(0, 1).log_softmax(1) for logits in (theirs, ours))
    expected = {
        "tokens": 117,
        "kl": (p.exp() * (p - q)).sum(1).mean(),
        "top1": (p.argmax(1) == q.argmax(1)).float().mean(),
        "perplexity": torch.nn.functional.nll_loss(q, ids[:, 1:].flatten()).exp(),
        "source_perplexity": torch.nn.functional.nll_loss(p, ids[:, 1:].flatten()).exp(),
    }
    assert figures == pytest.approx(
        {key: float(value) for key, value in expected.items()}, rel=1e-3
    )


@pytest.mark.parametrize("name", CASES[1:])
@pytest.mark.parametrize("quantization", ["q4f16_ft", "q4f16_1"])
def test_calibration_is_closer_to_the_source_in_the_same_layout(tmp_path, name, quantization):
    source, plain, better = (
        write_model(tmp_path / "source", name),
        tmp_path / "plain",
        tmp_path / "better",
    )
    design, opened = converted(source, quantization, plain), open_source(str(source))
    sample = np.random.default_rng(1).integers(0, 512, (8, 120)).tolist()
    better.mkdir()
    calibration.calibrate(
        opened.config, opened.tensors(), quantization, better, sample, load_settings()
    )
    assert (better / "tensor-cache.json").read_bytes() == (plain / "tensor-cache.json").read_bytes()
    assert measure(source, design, better)[0]["kl"] < 0.8 * measure(source, design, plain)[0]["kl"]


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


def test_the_shipped_texts_share_no_sentence():
    lines = [
        {line for line in text(None).content.split(". ") if len(line) > 30}
        for text in (texts.calibration, texts.evaluation)
    ]
    assert min(map(len, lines)) > 40
    assert not lines[0] & lines[1]


def figures(kl, **more):
    return Quality(
        **{
            "text": "t",
            "text_sha256": "0",
            "tokens": 9,
            "perplexity": 30,
            "source_perplexity": 20,
            "top1": 0.6,
            "kl": kl,
        }
        | more
    )


@pytest.mark.parametrize(
    ("kl", "limits", "published", "cause"),
    [
        (3.2, {}, None, None),
        (5.1, {}, None, "5.100, above max_kl 5"),
        (float("nan"), {}, None, "above max_kl"),
        (0.5, {"max_kl": 0.4}, None, "above max_kl 0.4"),
        (0.5, {"max_perplexity_ratio": 1.4}, None, "1.50 times"),
        (0.5, {"min_top1": 0.7}, None, "below min_top1"),
        (0.5, {}, figures(0.4), None),
        (0.9, {}, figures(0.2), "0.900 against the published version's 0.200"),
        (0.9, {"max_regression": 5}, figures(0.2), None),
        (0.9, {}, figures(0.2, text_sha256="other"), None),
    ],
)
def test_the_gate(kl, limits, published, cause):
    try:
        require_quality(figures(kl), QualityLimits(**limits), published)
        verdict = None
    except CheckError as error:
        verdict = str(error)
    assert cause in verdict if cause else verdict is None


def overwrite(tensor, values):
    with tensor.path.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(values.tobytes())


def shuffled_scales(shards):
    for name in [name for name in shards if name.endswith("q_scale")]:
        overwrite(shards[name], np.random.default_rng(0).permutation(shards[name].whole().ravel()))


def wrong_layout(shards):
    for name in [name for name in shards if name.endswith("proj.q_weight")]:
        overwrite(shards[name], shards[name].whole().T)


def swapped_tensors(shards):
    for suffix in ("q_weight", "q_scale"):
        first, second = (
            shards[f"model.layers.{layer}.mlp.gate_up_proj.{suffix}"] for layer in (0, 1)
        )
        values = first.whole(), second.whole()
        overwrite(first, values[1])
        overwrite(second, values[0])


@pytest.mark.xdist_group("gate")
class TestARealModel:
    @pytest.fixture(scope="class")
    @staticmethod
    def delivered(tmp_path_factory):
        folder = tmp_path_factory.mktemp("quality")
        (folder / "text.txt").write_text(texts.evaluation(None).content[:1400])
        path, store = (
            write_manifest(folder, task(SMOLLM, evaluation_text="text.txt")),
            open_store(folder / "store"),
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KILN_QUALITY", "true")
            (outcome,) = deliver(path, store).outcomes
            yield path, store, outcome

    def test_the_figures_are_in_the_index_and_the_library_agrees_with_the_scored_weights(
        self, delivered
    ):
        _, store, outcome = delivered
        checks = read_index(store).models[NAME].checks
        assert (checks.quality, checks.quality.text, checks.quality.tokens) == (
            outcome.quality,
            "text.txt",
            255,
        )
        assert 0.1 < checks.quality.kl < 0.6
        assert 0 < checks.runs[0].logit_error < 0.01

    @pytest.mark.parametrize("damage", [shuffled_scales, wrong_layout, swapped_tensors])
    def test_damaged_weights_are_stopped_and_the_last_good_version_stays(
        self, delivered, monkeypatch, damage
    ):
        path, store, outcome = delivered
        real = plain.convert
        monkeypatch.setattr(plain, "convert", lambda *a: real(*a) or damage(read_shards(a[3])))
        monkeypatch.setattr(process, "isolated", lambda call, _: call())
        monkeypatch.setattr(
            "modelkiln.backends.native.installation.CONVERTER_REVISION",
            100 + len(damage.__name__) + ord(damage.__name__[1]),
        )
        (failure,) = deliver(path, store).failures
        assert "The quality gate stopped this build" in failure.detail
        assert "above max_kl 5" in failure.detail
        assert f"against the published version's {outcome.quality.kl:.3f}" in failure.detail
        assert served(store) == {NAME: outcome.version}
        assert "An earlier run stopped this build" in refusal(path, store)
        relaxed = write_manifest(
            path.parent / "relaxed",
            task(SMOLLM, evaluation_text="../text.txt", quality={"max_regression": 99}),
        )
        assert plan(relaxed, store).decisions[0].action == "build"

    def test_a_tighter_limit_applies_to_what_is_already_built(self, delivered):
        path, store, _ = delivered
        strict = write_manifest(
            path.parent / "strict",
            task(SMOLLM, evaluation_text="../text.txt"),
            default_quality={"max_kl": 0.01},
        )
        assert "above max_kl 0.01" in refusal(strict, store)

    def test_a_library_that_disagrees_with_its_weights_is_stopped(self, delivered):
        _, store, _ = delivered
        entry = read_index(store).models[NAME]
        with pytest.raises(CheckError, match=r"differ by .* from those of its own weights"):
            smoke.run(
                NativeCompiler(this_toolchain(), load_settings()),
                store.root / entry.prefix,
                Target.parse(CPU),
                smoke.Probe([1, 2, 3], np.ones(49152)),
            )


def test_a_manifest_can_ask_for_calibration(tmp_path, folder_store, monkeypatch):
    monkeypatch.setenv("KILN_QUALITY", "true")
    monkeypatch.setattr(process, "isolated", lambda call, _: call())
    source = write_model(tmp_path / "source")
    plain, better = (
        deliver(write_manifest(tmp_path, task(source, calibrate=c)), folder_store).outcomes[0]
        for c in (False, True)
    )
    assert better.detail.startswith("calibration changed: make weights; reuse")
    assert better.quality.kl < plain.quality.kl
    assert read_index(folder_store).models[NAME].weights.calibrated
