import shutil

import numpy as np
import pytest

from modelkiln.checks.gate import require_quality
from modelkiln.errors import CheckError
from modelkiln.manifest import QualityLimits
from modelkiln.quantization import plain
from modelkiln.reference import texts
from modelkiln.runtime.shards import read_shards
from modelkiln.source import open_source
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.store.index import read_index
from modelkiln.store.records import Quality
from modelkiln.weights.design import own_design
from support import open_store, reference, task, write_manifest
from support.delivery import deliver, measuring, plan, refusal
from support.models import SMOLLM, write_model
from support.versions import served

NAME = "tiny-q4f16_1-MLC"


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
        (0.9, {}, figures(0.2, method={"revision": 2}), None),
    ],
)
def test_the_gate(kl, limits, published, cause):
    try:
        require_quality(figures(kl), QualityLimits(**limits), published)
        verdict = None
    except CheckError as error:
        verdict = str(error)
    assert cause in verdict if cause else verdict is None


def test_a_stopped_build_is_tried_again_when_its_evaluation_text_changes(tmp_path, folder_store):
    text, source = tmp_path / "text.txt", write_model(tmp_path / "source")
    text.write_text("One text. " * 60)
    path = write_manifest(tmp_path, task(source, evaluation_text=text.name, quality={"max_kl": 0}))
    with measuring(), reference.short_answers():
        assert "The quality gate stopped" in deliver(path, folder_store).failures[0].detail
        assert "An earlier run stopped this build" in refusal(path, folder_store)
        text.write_text("Another text. " * 60)
        assert plan(path, folder_store).decisions[0].action == "build"


def test_reused_weights_keep_their_figures_only_if_they_were_measured_alike(tmp_path, folder_store):
    source = write_model(tmp_path / "source")

    def scored(**keys):
        with measuring(), reference.short_answers():
            (outcome,) = deliver(
                write_manifest(tmp_path, task(source, **keys)), folder_store
            ).outcomes
        return outcome.quality

    first = scored(conv_template="llama-2")
    assert (first.method.revision, first.method.sequence) == (2, 256)
    assert scored(conv_template="chatml") == first, "the template has no part in the score"
    short = scored(conv_template="chatml", max_input_length=64, max_total_length=128)
    assert (short.method.sequence, short.is_like(first), short.kl == first.kl) == (
        128,
        False,
        False,
    )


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
        with measuring():
            with reference.short_answers():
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
        assert 0 < checks.runs[0].kl < 0.001

    @pytest.mark.parametrize("damage", [shuffled_scales, wrong_layout, swapped_tensors])
    def test_damaged_weights_are_stopped_and_the_last_good_version_stays(
        self, delivered, monkeypatch, damage
    ):
        path, store, outcome = delivered
        real = plain.convert
        monkeypatch.setattr(plain, "convert", lambda *a: real(*a) or damage(read_shards(a[3])))
        monkeypatch.setattr(
            "modelkiln.backends.native.installation.CONVERTER_REVISION",
            100 + len(damage.__name__) + ord(damage.__name__[1]),
        )
        (failure,) = deliver(path, store).failures
        assert "differs by more than q4f16_1 rounds" in failure.detail
        assert served(store) == {NAME: outcome.version}
        assert "An earlier run stopped this build" in refusal(path, store)
        relaxed = write_manifest(
            path.parent / "relaxed",
            task(SMOLLM, evaluation_text="../text.txt", quality={"max_regression": 99}),
        )
        assert plan(relaxed, store).decisions[0].action == "build"

    @pytest.fixture(scope="class")
    @staticmethod
    def calibrated(delivered):
        """A copy of the store with the same model at light effort, on the text that ships."""
        path, store, _ = delivered
        prompts = [{"prompt": "What is the capital of France?", "must_contain": "Paris"}]
        keys = {"conv_template": "chatml", "calibrate": True, "prompts": prompts}
        wanted = task(SMOLLM, destination="better", evaluation_text="../text.txt", **keys)
        copy = open_store(shutil.copytree(store.root, path.parent / "copy"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KILN_CALIBRATION", "light")
            (better,) = deliver(write_manifest(path.parent / "better", wanted), copy).outcomes
        return copy, better

    def test_calibrated_weights_run_in_the_same_library_and_answer_well(
        self, delivered, calibrated
    ):
        (_, _, outcome), (_, better) = delivered, calibrated
        assert (better.result, better.degraded) == ("built", None), better.detail
        assert better.quality.kl < 0.3 * outcome.quality.kl

    def test_calibration_beats_plain_rounding_by_the_margin_that_the_readme_claims(
        self, calibrated
    ):
        """On the 1,020 tokens of docs/quality.md, where light effort has 0.098 and full 0.095.

        Another CPU moves a calibrated figure by up to 0.008.
        """
        store, better = calibrated
        source, models = open_source(SMOLLM), read_index(store).models
        design = own_design(source.config, "q4f16_1", {}, None)
        tokenizer = read_vocabulary(source, design.transformer.vocab_size).loaded
        tokens = tokenizer.encode(texts.evaluation(None).content).ids
        pieces = texts.sequences(tokens, [], texts.SEQUENCE, 1024)
        plain_kl, calibrated_kl = (
            reference.measure(SMOLLM, design, store.root / models[name].prefix, pieces)["kl"]
            for name in (NAME, better.name)
        )
        assert plain_kl == pytest.approx(0.44, abs=0.01)
        assert calibrated_kl < 0.098 + 0.008

    def test_a_tighter_limit_applies_to_what_is_already_built(self, delivered):
        path, store, _ = delivered
        strict = write_manifest(
            path.parent / "strict",
            task(SMOLLM, evaluation_text="../text.txt"),
            default_quality={"max_kl": 0.01},
        )
        assert "above max_kl 0.01" in refusal(strict, store)
