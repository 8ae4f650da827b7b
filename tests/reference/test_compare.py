import numpy as np
import pytest
import torch

from modelkiln.reference import texts
from support import reference
from support.models import CASES, converted, write_model
from support.reference import SEQUENCES, measure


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


def test_the_shipped_texts_share_no_sentence():
    lines = [
        {line for line in text(None).content.split(". ") if len(line) > 30}
        for text in (texts.calibration, texts.evaluation)
    ]
    assert min(map(len, lines)) > 40
    assert not lines[0] & lines[1]
