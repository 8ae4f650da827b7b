"""What is said and refused where mlc-llm lacks a model that we build, or would compute another."""

import pytest

from modelkiln.backends.mlc import limitations
from modelkiln.backends.toolchain import Toolchain
from modelkiln.client.commands import serve_commands
from modelkiln.families import FAMILIES
from modelkiln.manifest.names import OWN_QUANTIZATIONS
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.store.index import read_index
from support import CPU, DATA, kiln, task, write_manifest
from support.delivery import deliver, plan, refusal, source_model
from support.models import MLC_CASES, case, edit_json, write_model
from support.versions import made_up

WITH_MLC = Toolchain.model_validate_json((DATA / "toolchain.json").read_text())
SM90 = "x86_64-cu130-sm90"
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def manifest(folder, name, quantization="q4f16_1", overrides=None, targets=CPU, **changes):
    source = write_model(folder / "source", name, **changes)
    keys = {"overrides": {quantization: overrides or {}}, "targets": targets}
    return write_manifest(folder, task(source, quantization=quantization, **keys))


@pytest.mark.parametrize(
    ("name", "quantization", "changes", "what"),
    [
        ("smollm3", "q4f16_1", {}, "SmolLM3"),
        ("gemma2", "q4f16_ft", {}, "Gemma 2 in q4f16_ft"),
        ("gemma3", "q4f16_ft", {}, "Gemma 3 in q4f16_ft"),
        ("gemma3_text", "q0f16", {"tie_word_embeddings": False}, "Gemma 3 with an output layer"),
        ("qwen3_moe", "q4f16_0", {}, "Qwen3-MoE in q4f16_0"),
        ("qwen3_moe", "q4f16_1", {"mlp_only_layers": [0]}, "Qwen3-MoE with dense layers"),
    ],
)
def test_what_mlc_llm_lacks_is_planned_with_a_warning_and_refused_by_its_compiler(
    tmp_path, folder_store, name, quantization, changes, what
):
    (decision,) = plan(manifest(tmp_path, name, quantization, **changes), folder_store).decisions
    (warning,) = decision.warnings
    assert warning.startswith(f"No stock mlc-llm compiles {what}")
    assert ("use q4f16_1" in warning) == (quantization in what)
    path = manifest(tmp_path, name, quantization, targets=SM90, **changes)
    (decision,) = plan(path, folder_store, WITH_MLC).decisions
    assert (f"mlc-llm cannot compile {what}" in decision.why) == (name != "gemma2")


@pytest.mark.parametrize("name", MLC_CASES)
def test_no_format_that_mlc_llm_has_converted_is_said_to_be_ours_alone(tmp_path, name):
    formats = case(name)["weights"].keys()
    alone = {q for q in formats if source_model(manifest(tmp_path, name, q)).only_our_libraries}
    assert alone == ({"q4f16_ft"} if name == "gemma2" else set())


def test_the_index_and_a_pull_say_that_only_our_library_serves_it(tmp_path, folder_store):
    path = manifest(tmp_path, "smollm3")
    for _ in ("built", "reused"):
        (outcome,) = deliver(path, folder_store).outcomes
        entry = read_index(folder_store).models[outcome.name]
        assert outcome.warnings == [entry.only_our_libraries]
    where = ("--store", folder_store.address, "--output", tmp_path / "out")
    done = kiln("pull", outcome.name, "--weights-only", *where)
    assert ("No stock mlc-llm compiles SmolLM3" in done.stderr, done.stdout) == (True, "")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma3_text", {}, "layers one rope, and this model has two"),
        ("qwen3", {"rope_scaling": YARN}, "no yarn rope scaling for qwen3"),
    ],
)
def test_a_rope_that_mlc_llm_would_get_wrong_is_noted_for_devices_and_refused_for_builders(
    tmp_path, folder_store, name, changes, cause
):
    (note,) = source_model(manifest(tmp_path, name, **changes)).notes()
    assert cause in note
    assert serve_commands(tmp_path, made_up("m", {}, notes=[note]), None) == {}
    path = manifest(tmp_path, name, targets=SM90, **changes)
    assert cause in refusal(path, folder_store, WITH_MLC)


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_the_command_for_weights_alone_ends_the_context_at_a_window(tmp_path, name):
    notes = source_model(manifest(tmp_path, name, sliding_window=32)).notes()
    (command,) = serve_commands(tmp_path, made_up("m", {}, notes=notes), None).values()
    assert command.endswith("--overrides 'context_window_size=32;prefill_chunk_size=32'")


def test_a_vision_tower_that_is_left_out_is_noted(tmp_path):
    assert "text model alone" in source_model(manifest(tmp_path, "gemma3")).notes()[0]


def test_mlc_llms_library_ends_at_a_window_unless_it_is_asked_for_its_own(tmp_path, folder_store):
    def decided(targets=SM90, toolchain=WITH_MLC, **overrides):
        path = manifest(tmp_path, "mistral", "q4f16_1", overrides, targets, sliding_window=32)
        return plan(path, folder_store, toolchain).decisions[0]

    assert "is this model for 32 tokens" in decided().warnings[0]
    design = source_model(tmp_path / "models.json").design
    assert limitations.limits(design, {}) == {"context_window_size": 32, "prefill_chunk_size": 32}
    assert "past this model's sliding window of 32" in decided(context_window_size=33).why
    assert "needs the override sliding_window_size" in decided(context_window_size=-1).why
    assert "cannot honour context_window_size -1" in decided(CPU, None, context_window_size=-1).why
    rolling = decided(context_window_size=-1, sliding_window_size=32)
    assert (rolling.action, rolling.warnings) == ("build", [])
    source_model(tmp_path / "models.json").write_config(tmp_path)
    assert Dialogue(tmp_path).context > 10**6


def test_a_refusal_for_want_of_mlc_llm_lists_what_we_build(tmp_path, folder_store):
    path = manifest(tmp_path, "llama2", "q4f16_2")
    assert ", ".join(OWN_QUANTIZATIONS) in refusal(path, folder_store)
    edit_json(tmp_path / "source" / "config.json", model_type="olmo")
    why = refusal(path, folder_store)
    assert f"{', '.join(FAMILIES)}. The model_type 'olmo' needs mlc-llm" in why
