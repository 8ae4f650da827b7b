"""What Granite's conformance cases leave out."""

import numpy as np
import pytest
import torch

from modelkiln import families
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.kit.checks import ACTIVE
from modelkiln.kit.models import LIMITS, write_source
from modelkiln.pipeline import keys
from modelkiln.quantization.calibrated.mixers import Batch
from modelkiln.quantization.calibrated.model import Calibration, CalibrationSet
from modelkiln.reference import agreement
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.probe import relative_error
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.targets import Target
from modelkiln.weights.design import own_design
from support import CPU, DATA, reference, task, write_manifest
from support.delivery import refusal, source_model
from support.libraries import shared_library
from support.models import case, converted, edit_tensors, write_model
from support.shapes import SHAPES

HYBRID = "granitemoehybrid"


def calibration(source):
    opened, output = open_source(str(source)), source / "weights"
    output.mkdir()
    transformer = families.describe(opened.config)
    return Calibration(transformer, opened.tensors(), "q4f16_1", output, load_settings())


@pytest.mark.parametrize("kind", ["nope", None])
def test_without_rope_the_logits_are_those_of_transformers(tmp_path, kind):
    source = write_model(tmp_path / "source", HYBRID, position_embedding_type=kind)
    design, ids = converted(source, "q0f32", tmp_path), reference.SEQUENCES[0]
    agreement.require_settings(reference.stored(source, design, tmp_path).network, 512)
    forward = calibration(source).forward
    table = forward.rows(forward.head, 0, 512)
    x = forward.embed({"embed": table}, torch.tensor([ids]))
    for number in range(2):
        x = forward.steps(number, forward.read(number), x, Batch())[-1]
    ours = forward.final_logits(forward.norm(forward.read(None), "final_norm", x[0]) @ table.T)
    theirs = reference.logits(reference.source_model(source), ids)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_residual_multiplier_is_calibrated_as_if_it_were_in_the_weights(tmp_path):
    def fold(tensors):
        for name, values in tensors.items():
            if name.endswith(("o_proj.weight", "output_linear.weight")):
                values /= 4

    apart = write_model(tmp_path / "apart", HYBRID, residual_multiplier=0.25)
    folded = write_model(tmp_path / "folded", HYBRID, residual_multiplier=1)
    edit_tensors(folded, fold)
    ours, twin = calibration(apart), calibration(folded)
    for made in (ours, twin):
        made.run(CalibrationSet(reference.SEQUENCES))
    for param in ours.forward.params:
        factor = 4 if param.role in ("out", "down") else 1
        got, expected = (made.stored(param, 0, param.shape[0]) for made in (ours, twin))
        assert np.linalg.norm(got / factor - expected) < 0.01 * np.linalg.norm(expected), param.name


def test_an_mlp_may_outgrow_float16_as_granite_4s_does(tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.shared_mlp.input_linear.weight"] *= 256

    source = write_source(tmp_path / "source", SHAPES[f"{HYBRID}-q0f16"][0])
    edit_tensors(source, enlarge)
    design = converted(source, "q0f16", tmp_path, ACTIVE, **LIMITS)
    library = shared_library(design, Target.parse(CPU), tmp_path / "cpu.so")
    theirs, ids, peaks = reference.source_model(source), reference.SEQUENCES[0], []
    down = theirs.model.layers[0].shared_mlp.output_linear
    down.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max()))
    expected = reference.logits(theirs, ids)[-1]
    assert peaks[0] > 65504
    ours = Model(tmp_path, library, threads=1, gpu=False).logits_after(ids)
    assert relative_error(ours, expected) < 0.003


@pytest.mark.parametrize(
    "key", ["embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"]
)
def test_another_multiplier_takes_another_library(key):
    config = case(HYBRID)["config"]
    one, other = (own_design(c, "q0f16", {}, None) for c in (config, config | {key: 7}))
    assert keys.shape_of_design(one, {}) != keys.shape_of_design(other, {})


@pytest.mark.parametrize("name", ["granite", HYBRID])
def test_only_our_libraries_serve_it_and_mlc_llm_is_refused(tmp_path, folder_store, name):
    source = write_model(tmp_path / "source", name)
    with_mlc = Toolchain.model_validate_json((DATA / "toolchain.json").read_text())
    path = write_manifest(tmp_path, task(source, targets="x86_64-cu130-sm90"))
    assert source_model(path).only_our_libraries.startswith("No stock mlc-llm compiles Granite")
    assert "mlc-llm cannot compile Granite" in refusal(path, folder_store, with_mlc)
    path = write_manifest(tmp_path, task(source, quantization="q4f16_2"))
    assert f"does not know the model_type '{name}'" in refusal(path, folder_store, with_mlc)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (HYBRID, {"layer_types": ["mamba", "attention"]}, "1 of its 2 layer_types Mamba layers"),
        (HYBRID, {"layer_types": ["linear_attention"] * 2}, "2 of its 2 layer_types Mamba layers"),
        (HYBRID, {"layer_types": None}, "all its layers are Mamba layers"),
        (HYBRID, {"layer_types": ["sliding_attention"] * 2}, "has no sliding_attention"),
        (HYBRID, {"num_local_experts": 64}, "has 64 experts a layer"),
        (HYBRID, {"position_embedding_type": "alibi"}, "position_embedding_type: Input should"),
        (HYBRID, {"normalization_function": "layernorm"}, "normalization_function: Input should"),
        (HYBRID, {"attention_bias": True}, "attention_bias True, which changes the arithmetic"),
        (HYBRID, {"logits_scaling": 0}, "logits_scaling: Input should be greater than 0"),
        ("granite", {"mlp_bias": True}, "mlp_bias True, which changes the arithmetic"),
        ("granite", {"num_local_experts": 8}, "num_local_experts 8, which changes the arithmetic"),
    ],
)
def test_a_granite_that_is_not_covered_is_refused(name, change, cause):
    with pytest.raises(InputError, match=cause):
        families.describe(case(name)["config"] | change)
