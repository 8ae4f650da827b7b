import numpy as np
import pytest
import torch
from transformers import AutoConfig, dynamic_module_utils

from modelkiln.manifest import names
from modelkiln.reference import agreement, compare, texts
from modelkiln.runtime.probe import relative_error
from support import reference
from support.models import CASES, case, converted, edit_json, edit_tensors, write_model
from support.reference import SEQUENCES, measure


@pytest.mark.parametrize("name", CASES)
def test_the_figures_are_those_of_a_whole_model_run(tmp_path, monkeypatch, name):
    for module in ("layerwise", "compare", "original", "agreement"):
        monkeypatch.setattr(f"modelkiln.reference.{module}.TABLE_ROWS", 200)
    source = write_model(tmp_path / "source", name)
    design = converted(source, "q4f16_ft", tmp_path)
    figures = measure(source, design, tmp_path)
    exact, _ = compare.trial_logits(
        reference.stored(source, design, tmp_path), SEQUENCES[0], [3, 20]
    )
    ids = torch.tensor(SEQUENCES)
    theirs, ours = (
        m(ids).logits.detach()
        for m in (
            reference.source_model(source),
            reference.dequantized_model(source, tmp_path, design),
        )
    )
    np.testing.assert_allclose(exact, ours[0, [2, 19]], atol=1e-4)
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


@pytest.mark.parametrize("name", CASES)
def test_unquantized_weights_give_the_recorded_logits_of_their_source(tmp_path, name):
    design = converted(write_model(tmp_path / "source", name), "q0f32", tmp_path)
    expected = case(name)["reference"]
    ids = expected["input_ids"]
    stored = reference.stored(tmp_path / "source", design, tmp_path)
    (logits,), _ = compare.trial_logits(stored, ids, [len(ids)])
    # Gemma's norms are stored with 1 added, and so rounded again, as in mlc-llm.
    tolerance = 0.01 if "gemma" in name else 0.0001
    assert relative_error(logits, np.array(expected["last_logits"])) < tolerance


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_the_references_apply_the_attn_factor_that_transformers_passes_over(tmp_path, name):
    def with_yarn(folder, **gain):
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
        return write_model(tmp_path / folder, name, rope_scaling=yarn | gain)

    source = with_yarn("source", attn_factor=0.5)
    twin = with_yarn("twin", attention_factor=0.5 * (1 + 0.1 * np.log(4)))
    expected = reference.logits(reference.source_model(twin), SEQUENCES[0])[-1]
    design = converted(source, "q0f32", tmp_path)
    stored = reference.stored(source, design, tmp_path)
    agreement.require_settings(stored.network, design.limits.context)
    (logits,), _ = compare.trial_logits(stored, SEQUENCES[0], [len(SEQUENCES[0])])
    assert relative_error(logits, expected) < 0.01
    assert measure(source, design, tmp_path)["kl"] < 1e-4


def test_a_models_own_code_never_runs(tmp_path, monkeypatch):
    source, ran = write_model(tmp_path / "source"), tmp_path / "ran"
    (source / "custom.py").write_text(
        f"open({str(ran)!r}, 'w').close()\nfrom transformers import LlamaConfig, LlamaModel\n"
    )
    classes = {"AutoConfig": "custom.LlamaConfig", "AutoModel": "custom.LlamaModel"}
    edit_json(source / "config.json", auto_map=classes, _name_or_path=str(source))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    design = converted(source, "q4f16_1", tmp_path)
    assert measure(source, design, tmp_path)["kl"] > 0
    assert not ran.exists()
    AutoConfig.from_pretrained(source, trust_remote_code=True)
    assert ran.exists(), "the trap does not work"


def test_the_shipped_texts_share_no_sentence():
    lines = [
        {line for line in text(None).content.split(". ") if len(line) > 30}
        for text in (texts.calibration, texts.evaluation)
    ]
    assert min(map(len, lines)) > 40
    assert not lines[0] & lines[1]


@pytest.mark.parametrize("quantization", names.PLAIN_QUANTIZATIONS)
@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
def test_plain_rounding_stays_within_what_the_check_allows(tmp_path, name, quantization):
    def spread(tensors):
        """Over the sizes that trained weights have, with rows of zeros and outliers."""
        draw = np.random.default_rng(0)
        for key, values in tensors.items():
            factors = 10.0 ** draw.integers(-9, 1, values.shape[:1] + (1,) * (values.ndim - 1))
            tensors[key] = (values * factors * draw.choice([0, 1, 1, 9], values.shape)).astype("f4")

    edit_tensors(source := write_model(tmp_path / "source", name), spread)
    design = converted(source, quantization, tmp_path)
    assert measure(source, design, tmp_path, nearest=True)["tokens"] == 117
