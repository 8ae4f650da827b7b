"""Devices by name: their targets, whether a build fits them, and the ceiling on its speed."""

import pytest

from modelkiln.backends import memory
from modelkiln.backends.choose import choose_compiler
from modelkiln.errors import ManifestError
from modelkiln.manifest import load_manifest
from modelkiln.manifest.devices import SHEETS
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.store.status import read_status
from modelkiln.targets import Target
from modelkiln.weights.design import own_design
from support import CPU, kiln, kiln_json, task, write_manifest
from support.delivery import deliver, plan, this_toolchain
from support.models import converted, write_model

ORIN = "aarch64-cu126-sm87"
KIOSK = {"name": "kiosk", "target": CPU, "usable_memory": "1GB", "bandwidth": "10 GB/s"}
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def targets(decision):
    return [library.target for library in decision.job.libraries]


def test_a_device_adds_its_target_and_a_tasks_devices_replace_the_default(tmp_path, folder_store):
    tasks = (
        task(),
        task(model_id="b", devices=["H100", "l4", "a10g"]),
        task(model_id="c", devices=[]),
    )
    path = write_manifest(tmp_path, *tasks, default_devices="orin-nano-8gb")
    expected = [[CPU, ORIN], [CPU, "x86_64-cu126-sm90", "x86_64-cu126-sm80"], [CPU]]
    assert [targets(decision) for decision in plan(path, folder_store).decisions] == expected
    assert [build["targets"] for build in kiln_json("check", path)] == expected


def test_our_compiler_makes_the_target_of_every_known_device():
    tools, settings = this_toolchain(), load_settings()
    made = {
        choose_compiler(Target.parse(s.target), None, tools, settings).name for s in SHEETS.values()
    }
    assert made == {"tvm"}
    assert SHEETS["orin-nano-8gb"] == (ORIN, 5_200_000_000, 102e9)


def test_limits_that_do_not_fit_are_refused_with_the_longest_context_that_does(
    tmp_path, folder_store
):
    source = write_model(tmp_path / "source", max_position_embeddings=2**20)
    small = {"name": "orin-nano-8gb", "usable_memory": "100MB"}

    def manifest(context):
        limits = {"q4f16_1": {"context_window_size": context, "prefill_chunk_size": 128}}
        return write_manifest(tmp_path, task(source, devices=["l4", small], overrides=limits))

    (refused,) = plan(manifest(None), folder_store).decisions
    roomy, tight = refused.devices
    assert (refused.action, roomy.fits, roomy.longest_context, tight.fits) == (
        "refuse",
        True,
        2**20,
        False,
    )
    assert "orin-nano-8gb has 100.0 MB for it" in refused.why
    assert f"The largest context that fits is {tight.longest_context}:" in refused.why
    for context, action in (
        (tight.longest_context, "build"),
        (tight.longest_context + 1, "refuse"),
    ):
        assert plan(manifest(context), folder_store).decisions[0].action == action
    shown = kiln("plan", manifest(512), "--store", folder_store.address).stdout
    assert "orin-nano-8gb: fits, with " in shown
    assert f"Longest context {tight.longest_context:,}. Ceiling " in shown


def test_a_device_that_changes_no_target_rebuilds_nothing_and_is_reported(tmp_path, folder_store):
    deliver(write_manifest(tmp_path, task()), folder_store)
    (outcome,) = deliver(write_manifest(tmp_path, task(devices=KIOSK)), folder_store).outcomes
    (fit,) = read_status(folder_store, "models").builds[outcome.name].devices
    assert (outcome.result, fit.device, fit.usable_bytes) == ("reused", "kiosk", 10**9)


@pytest.mark.parametrize("tied", [False, True])
def test_a_token_reads_every_stored_weight_but_an_untied_embedding(tmp_path, tied):
    source = write_model(tmp_path / "source", "qwen2", tie_word_embeddings=tied)
    design = converted(source, "q4f16_1", tmp_path / "out")
    sizes = {name: t.whole().nbytes for name, t in read_shards(tmp_path / "out").items()}
    looked_up = 0 if tied else sum(size for name, size in sizes.items() if "embed" in name)
    assert memory.bytes_a_token(design) == sum(sizes.values()) - looked_up


def test_a_token_reads_only_its_own_experts(tmp_path):
    design = converted(write_model(tmp_path / "source", "qwen3_moe"), "q4f16_1", tmp_path / "out")
    experts = design.transformer.layers[-1].mlp.experts
    read = [
        t.whole().nbytes * (experts.chosen / experts.count if len(t.shape) == 3 else 1)
        for name, t in read_shards(tmp_path / "out").items()
        if "embed" not in name or "head" not in design.transformer.parts
    ]
    assert (memory.bytes_a_token(design), experts.chosen < experts.count) == (sum(read), True)


def test_nvidias_figure_for_an_8b_on_an_orin_nano_lies_under_the_ceiling():
    """NVIDIA gives 19.14 tokens a second. 7.5 billion weights are read, at 4.5 bits each."""
    design = own_design(LLAMA_8B, "q4f16_1", {}, None)
    ceiling = SHEETS["orin-nano-8gb"].bandwidth / memory.bytes_a_token(design)
    assert 19.14 < ceiling == pytest.approx(102e9 / (7.505e9 * 4.5 / 8), rel=0.001)


@pytest.mark.parametrize(
    ("devices", "cause"),
    [
        (["orin-nano"], "unknown device 'orin-nano'. Did you mean 'orin-nano-"),
        ([{"name": "kiosk", "target": CPU}], "give its usable_memory, bandwidth"),
        ([KIOSK | {"bandwidth": "10GB"}], "needs bytes a second"),
        ([KIOSK | {"bandwidth": "10Gb/s"}], "needs bytes a second"),
        ([KIOSK | {"usable_memory": 8}], "needs a unit"),
        ([KIOSK | {"memory": "8GB"}], "Did you mean 'usable_memory'"),
        ([KIOSK, KIOSK | {"usable_memory": "2GB"}], "two devices are called kiosk"),
    ],
)
def test_a_wrong_device_is_an_error_of_the_manifest(tmp_path, devices, cause):
    with pytest.raises(ManifestError, match=cause):
        load_manifest(write_manifest(tmp_path, task(devices=devices)))
