"""An adapter in the basis of the stored weights, against PEFT, for every dense family."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from modelkiln import families
from modelkiln.quantization.calibrated import gptq, model
from modelkiln.quantization.calibrated.forward import ROUNDED_PLAINLY
from modelkiln.reference import compare
from modelkiln.reference.adapted import Adapted
from modelkiln.runtime.engine.lora import read_adapter
from modelkiln.runtime.probe import relative_error
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.source.unmerged import UnmergedAdapter
from modelkiln.weights.adapter import convert_adapter
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.formats import QUANTIZATIONS
from modelkiln.weights.lora import lora_modules
from support.adapters import every_linear_layer, train_lora
from support.models import CASES, NEWEST, converted, write_model
from support.reference import SEQUENCES, logits, stored

SAMPLE = np.random.default_rng(1).integers(0, 512, (4, 60)).tolist()
DENSE = [name for name in (*CASES, *NEWEST) if name != "qwen3_moe"]


def calibrated_without_rounding(source, output):
    """Calibrates for real, and keeps each matrix as it was before it was corrected and rounded.

    So only the change of basis is left, and a fault in it has no rounding to hide behind.
    """
    opened, kept = open_source(str(source)), {}
    transformer = families.describe(opened.config)

    def unrounded(_, weights, form):
        return gptq.QuantizedMatrix(weights, torch.ones(len(weights), 1), form)

    def keep(_, param, start, matrix):
        kept[param.name] = matrix.values().numpy().copy()

    def keep_vectors(calibration, layer, vectors):
        for param in calibration.forward.params:
            if param.layer == layer and model.key(param) in vectors:
                kept[param.name] = vectors[model.key(param)].numpy()

    with (
        patch.object(gptq.Gptq, "round", unrounded),
        patch.object(gptq.QuantizedMatrix, "values", lambda own: own.codes * own.scales),
        patch.object(gptq.Gptq, "solve", lambda _, products: torch.zeros_like(products)),
        patch.object(model, "format_of", lambda *_: QUANTIZATIONS["q4f16_ft"]),
        patch.object(model.Calibration, "_write_matrix", keep),
        patch.object(model.Calibration, "_write_vectors", keep_vectors),
        patch.object(model.ShardWriter, "close", lambda _: None),
    ):
        calibration = model.Calibration(
            transformer, opened.tensors(), "q0f16", output, load_settings()
        )
        calibration.run(model.CalibrationSet(SAMPLE))
    for param in transformer.params():
        if param.role in ROUNDED_PLAINLY:
            kept[param.name] = calibration.forward.rows(param, 0, param.shape[0]).numpy()
    return kept


@pytest.mark.parametrize("name", DENSE)
def test_on_calibrated_weights_it_gives_the_logits_of_peft(tmp_path, name):
    source, output = write_model(tmp_path / "source", name), tmp_path / "out"
    design = converted(source, "q0f16", output)
    transformer, tokens, ends = design.transformer, SEQUENCES[0], list(range(1, 41))
    layers = every_linear_layer(transformer)
    theirs = train_lora(source, tmp_path / "lora", spread=0.05, target_modules=layers)
    kept = calibrated_without_rounding(source, output)
    adapter = UnmergedAdapter(open_source(str(source)), open_source(str(tmp_path / "lora")))
    base = stored(source, design, output)
    base = type(base)(base.network, lambda param, start, stop: kept[param.name][start:stop])

    def error(basis):
        convert_adapter(transformer, adapter, basis, tmp_path / "a.npz")
        terms = read_adapter(tmp_path / "a.npz", [m.shape for m in lora_modules(transformer)])
        ours = compare.trial_logits(Adapted.of(base, terms), tokens, ends)[0]
        return relative_error(ours, logits(theirs, tokens))

    basis = ChangeOfBasis.load(output)
    with theirs.disable_adapter():
        plain = logits(theirs, tokens)
    # Stretching a tied table is not exact, for the base either.
    of_base = relative_error(compare.trial_logits(base, tokens, ends)[0], plain)
    assert of_base < (0.2 if "0.out.stretch" in basis.arrays else 1e-4)
    allowed = 2e-3 + 1.2 * of_base
    assert error(basis) < allowed < error(ChangeOfBasis()) / 1.5
