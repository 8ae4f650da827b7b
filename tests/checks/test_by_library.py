"""Models that only mlc-llm converts. Without one, a script hands over what we made of a Llama."""

import shutil
import sys

import pytest
import torch
import transformers

from modelkiln.backends.toolchain import Toolchain
from modelkiln.reference import texts
from modelkiln.runtime.chat.chat_config import CHAT_CONFIG
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.store.index import read_index
from modelkiln.targets import Target, host_cpu
from support import CPU, DATA, MLC_PYTHON, reference, task, write_manifest
from support.delivery import deliver, measuring, source_model
from support.libraries import shared_library
from support.models import converted, edit_json, edit_tensors, write_model, write_tokenizer

SCRIPT = f"""#!/bin/sh
cd "$(dirname "$0")"
for last; do :; done
case "$2" in
describe) cp described.json "$3";;
gen_config) cp config/{CHAT_CONFIG} "${{last#--output=}}";;
convert_weight) cp weights/* "${{last#--output=}}";;
compile) cp "$(printf %s "${{last#--output=}}" | sed 's|.*/||')" "${{last#--output=}}";;
answer) echo '["An answer"]' > "$3";;
*) PYTHONPATH=$PWD exec {sys.executable} "$@";;
esac
"""


@pytest.fixture
def made(tmp_path, monkeypatch):
    """The source, and the design of the weights that the script gives."""
    source, mlc = write_model(tmp_path / "source", "llama2"), tmp_path / "mlc"
    write_tokenizer(source, size=512)
    drawn = source_model(write_manifest(tmp_path, task(source)))
    converted(source, "q4f16_1", mlc / "weights")
    (mlc / "config").mkdir()
    drawn.write_config(mlc / "config")
    shared_library(drawn.design, Target.parse(CPU), mlc / f"{CPU}.so")
    recorded = Toolchain.model_validate_json((DATA / "toolchain.json").read_text()).mlc_llm
    (mlc / "described.json").write_text(recorded.model_dump_json())
    (mlc / "mlc_llm.py").touch()
    (mlc / "python").write_text(SCRIPT)
    (mlc / "python").chmod(0o755)
    monkeypatch.setenv("KILN_MLC_PYTHON", str(mlc / "python"))
    return source, drawn.design


def build(source, store, **keys):
    wanted = {"quantization": "q4f16_2", "targets": {"target": CPU, "compiler": "mlc"}} | keys
    with measuring():
        (outcome,) = deliver(write_manifest(source.parent, task(source, **wanted)), store).outcomes
    return outcome


def test_the_figures_are_those_of_transformers_and_are_kept_with_the_weights(made, folder_store):
    source, design = made
    quality, mlc = build(source, folder_store).quality, source.parent / "mlc"
    ids = Dialogue(mlc / "config").encode(texts.evaluation(None).content)[:64]
    models = (
        reference.source_model(source),
        reference.dequantized_model(source, mlc / "weights", design),
    )
    p, q = (torch.from_numpy(reference.logits(model, ids)[:-1]).log_softmax(1) for model in models)
    expected = {
        "tokens": 63,
        "kl": (p.exp() * (p - q)).sum(1).mean(),
        "perplexity": torch.nn.functional.nll_loss(q, torch.tensor(ids[1:])).exp(),
        "source_perplexity": torch.nn.functional.nll_loss(p, torch.tensor(ids[1:])).exp(),
    }
    figures = quality.model_dump(include=set(expected))
    assert figures == pytest.approx({k: float(v) for k, v in expected.items()}, rel=0.01)
    same = int((p.argmax(1) == q.argmax(1)).sum())
    assert quality.top1 == pytest.approx(same / 63, abs=0.02)
    assert str(quality).endswith(f"by its {CPU} library")

    again = build(source, folder_store, system_message="Be brief.")
    assert (again.result, again.quality) == ("built", quality)
    assert "measure quality" not in [step.name for step in again.steps]


def test_weights_that_are_not_the_sources_are_marked_or_stopped(made, folder_store):
    source, _ = made
    edit_tensors(source, lambda tensors: tensors["model.norm.weight"].fill(-1))
    stopped = build(source, folder_store, quality={"max_kl": 0.5})
    assert "above max_kl 0.5. Choose a finer" in stopped.detail
    assert not read_index(folder_store).models
    assert build(source, folder_store).degraded.endswith("above 0.5. Build it in q0f16.")


@pytest.mark.parametrize("cause", ["transformers cannot run its source", "none of its libraries"])
def test_where_it_cannot_be_measured_a_version_says_why_and_limits_stop_it(
    made, folder_store, monkeypatch, cause
):
    source, keys = made[0], {}
    if cause.startswith("transformers"):
        edit_json(source / "config.json", model_type="internlm")
    else:
        keys["targets"] = target = f"{host_cpu()}-cu130-sm75"
        monkeypatch.setattr("modelkiln.backends.choose.find_gpu", lambda: None)
        monkeypatch.setattr("modelkiln.backends.cubin.require_target", lambda *_: None)
        shutil.copy(source.parent / "mlc" / f"{CPU}.so", source.parent / "mlc" / f"{target}.so")
    assert cause in build(source, folder_store, quality={"max_kl": 1}, **keys).detail
    outcome = build(source, folder_store, **keys)
    assert (outcome.result, outcome.quality) == ("built", None)
    assert outcome.warnings[-1].startswith(f"Its quality is not measured, since {cause}")


@pytest.mark.skipif(not MLC_PYTHON, reason="KILN_MLC_PYTHON is not set")
def test_a_family_that_only_mlc_llm_has_is_measured(tmp_path, folder_store, monkeypatch):
    monkeypatch.setenv("KILN_MLC_PYTHON", MLC_PYTHON)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    ids = {"vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        "olmo", **sizes, **heads, **ids, initializer_range=0.08, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained(tmp_path / "m")
    edit_json(tmp_path / "m" / "config.json", rope_theta=10000.0)
    write_tokenizer(tmp_path / "m")
    exact, rounded = (
        build(tmp_path / "m", folder_store, quantization=q) for q in ("q0f16", "q4f16_1")
    )
    assert (exact.result, rounded.result) == ("built", "built"), exact.detail + rounded.detail
    assert exact.quality.kl < 0.001 < 0.01 < rounded.quality.kl < 0.5
