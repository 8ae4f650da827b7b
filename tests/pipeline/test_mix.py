"""q4f16_mix from a manifest to a device: its budget, its late library, and its refusals."""

import json
import re

import pytest

import modelkiln
from modelkiln.errors import InputError
from modelkiln.kit.models import MODELS
from modelkiln.manifest import load_manifest
from modelkiln.pipeline.plan.offline import refusals
from modelkiln.settings import load_settings
from modelkiln.store.index import read_index
from modelkiln.store.mlc_limits import cannot_compile
from support import CPU, kiln, task, write_manifest
from support.adapters import every_linear_layer, train_lora
from support.delivery import deliver, measuring, plan, refusal, source_model
from support.models import shard_bytes, write_model
from support.reference import short_answers
from support.serving import serving

MIX = "q4f16_mix"
LIMITS = {MIX: {"context_window_size": 256, "prefill_chunk_size": 128}}


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Its tables end inside a tile."""
    monkeypatch.setenv("KILN_CALIBRATION", "light")
    return write_model(tmp_path / "source", vocab_size=509, tie_word_embeddings=False)


def manifest(source, **keys):
    usual = {"quantization": [MIX], "targets": CPU, "overrides": LIMITS}
    return write_manifest(source.parent, task(source, **usual | keys))


def budget(source, store, **keys):
    (decision,) = plan(manifest(source, **keys), store).decisions
    assert decision.action == "build", decision.why
    assert decision.memory["weights"] == decision.job.weights.budget
    return decision.job.weights.budget


def device(usable):
    return [{"name": "kiosk", "target": CPU, "usable_memory": f"{usable}B", "bandwidth": "1GB/s"}]


def built(path, store):
    with measuring(), short_answers():
        (outcome,) = deliver(path, store).outcomes
    assert outcome.result == "built", outcome.detail
    return read_index(store).models[outcome.name]


def test_it_is_delivered_within_its_budget_and_its_library_follows_its_weights(
    tmp_path, source, folder_store
):
    first = built(manifest(source), folder_store)
    weights, (library,) = first.weights, first.libraries
    assert 0.97 * weights.budget < first.memory["weights"] <= weights.budget
    assert len(set(weights.bits.values())) > 1
    assert first.checks.runs[0].kl < 0.001
    assert "No stock mlc-llm compiles a model in q4f16_mix" in cannot_compile(first)
    assert plan(manifest(source), folder_store).decisions[0].action == "reuse"

    shown = kiln("show", first.name, "--store", folder_store.address).stdout
    assert f"Bits of embed: {weights.bits['embed']}" in shown
    bars = "".join(chr(0x2580 + weights.bits[f"{layer}.down"]) for layer in range(2))
    assert re.search(rf"down +{bars}\n", shown)

    path = manifest(source, system_message="Be brief.")
    assert plan(path, folder_store).decisions[0].why.endswith(f"reuse weights, {CPU}")
    second = built(path, folder_store)
    assert (second.weights.bits, second.libraries[0].key) == (weights.bits, library.key)
    assert not any(step.name.startswith(("compile", "calibrate")) for step in second.steps)

    modules = every_linear_layer(source_model(path).design.transformer)
    train_lora(source, lora := tmp_path / "lora", target_modules=modules)
    path = manifest(source, system_message="Be brief.", max_size="1GB")
    assert plan(path, folder_store).decisions[0].why.startswith("size budget changed: make weights")
    third = built(manifest(source, max_size="1GB", adapters={"own": str(lora)}), folder_store)
    assert set(third.weights.bits.values()) == {8}
    assert third.libraries[0].key != library.key
    assert third.checks.quality.kl < first.checks.quality.kl / 20
    assert third.adapters["own"].quality.kl < first.checks.quality.kl / 10

    folder = modelkiln.pull(third.name, store=folder_store.address, output=tmp_path / "out").folder
    with serving(folder) as client:
        asked = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
        assert client.chat.completions.create(model="own", **asked).usage.completion_tokens


def test_the_budget_is_max_size_or_what_the_smallest_device_leaves(source, folder_store):
    (usual,) = plan(
        manifest(source, quantization=["q4f16_1"], overrides={"q4f16_1": LIMITS[MIX]}), folder_store
    ).decisions
    size, rest = usual.memory["weights"], usual.memory["kv_cache"] + usual.memory["workspace"]
    assert budget(source, folder_store) == size * 12 // 10
    assert budget(source, folder_store, devices=device(10**10)) == size * 12 // 10
    assert budget(source, folder_store, max_size=f"{size * 3 // 2}B") == size * 3 // 2
    for spare in (1, 100):
        left = budget(source, folder_store, devices=device(rest + size * 9 // 10 + spare))
        assert left == size * 9 // 10

    too_much = manifest(source, max_size="1GB", devices=device(rest + size))
    assert f'Or lower max_size to "{size // 1000}kB".' in refusal(too_much, folder_store)
    why = refusal(manifest(source, devices=device(rest + 5000)), folder_store)
    assert "5.0 kB is left for the weights, and the smallest q4f16_mix has" in why


def test_a_budget_that_cannot_be_met_is_refused_with_the_smallest_that_can(source, folder_store):
    why = refusal(manifest(source, max_size="1kB"), folder_store)
    least = int(re.search(r'Raise it to "(\d+)kB"', why)[1])
    assert budget(source, folder_store, max_size=f"{least}kB") == 1000 * least
    assert "smallest q4f16_mix" in refusal(
        manifest(source, max_size=f"{least - 1}kB"), folder_store
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"calibrate": False}, "q4f16_mix is made by calibrating"),
        ({"max_size": 90}, "needs a unit"),
        ({"max_size": "1,5GB"}, "'1,5GB' is not a size"),
        ({"quantization": ["q4f16_1"], "overrides": {}, "max_size": "9MB"}, "applies only to"),
    ],
)
def test_a_task_that_contradicts_itself_is_refused(source, keys, cause):
    with pytest.raises(InputError, match=cause):
        load_manifest(manifest(source, **keys))


@pytest.mark.parametrize(
    ("config", "keys", "cause"),
    [
        (MODELS["bert-q4f16_1"][0], {}, "only for chat models, and this is an embedder"),
        ({"model_type": "mixtral"}, {}, "only for the families that modelkiln itself builds"),
        (None, {"targets": [{"target": CPU, "compiler": "mlc"}]}, "cannot read q4f16_mix"),
    ],
)
def test_what_cannot_be_mixed_is_refused_offline_too(source, folder_store, config, keys, cause):
    if config:
        (source / "config.json").write_text(json.dumps(config))
    path = manifest(source, **keys)
    assert cause in refusals(load_manifest(path).builds[0], load_settings())[0]
    assert cause in refusal(path, folder_store)


def test_compiling_alone_takes_the_widths_from_the_converted_weights(tmp_path, source):
    size, output = source_model(manifest(source)).design.weight_bytes, tmp_path / "weights"
    kiln("convert", source, f"--quantization={MIX}", f"--max-size={size}B", f"--output={output}")
    assert 0.97 * size < sum(map(len, shard_bytes(output))) <= size
    options = f"--quantization={MIX}", f"--target={CPU}", f"--output={tmp_path / 'library.so'}"
    assert "Give --weights" in kiln("compile", source, *options, expect=2).stderr
    other = write_model(tmp_path / "other", vocab_size=600, tie_word_embeddings=False)
    refused = kiln("compile", other, *options, f"--weights={output}", expect=2)
    assert "does not have this model's weights" in refused.stderr
    kiln("compile", source, *options, f"--weights={output}")
    assert b"model.embed_tokens.q_tiles" in (tmp_path / "library.so").read_bytes()
