"""A task's draft model: built, delivered and counted with its model, or refused."""

from datetime import timedelta

import psutil
import pytest

import modelkiln
from modelkiln.client.describe import describe
from modelkiln.store import gc
from modelkiln.store.index import read_index
from support import CPU, OTHER_CPU, kiln, kiln_json, open_store, task, write_manifest
from support.delivery import deliver, finish, plan, refusal, this_toolchain
from support.models import edit_json, edit_tensors, write_model, write_tokenizer
from support.serving import ask, serving, text_of
from support.versions import key_pair

NAME, OTHER = "tiny-q0f16-MLC", f"{OTHER_CPU}-cpu"


@pytest.fixture
def write(tmp_path):
    """The draft model is the model itself in 4 bits."""
    for name in ("large", "small"):
        write_model(tmp_path / name)
    (tmp_path / "small" / "LICENSE").write_text("Its own terms.")
    usual = {"quantization": "q0f16", "draft": "small"}
    return lambda **more: write_manifest(tmp_path, task("large", **usual | more))


def why(path, store):
    return plan(path, store).decisions[0].why


def test_it_is_one_version_with_its_model_and_a_server_answers_the_same_with_it(
    write, folder_store, tmp_path, monkeypatch
):
    private, public = key_pair(tmp_path, "key")
    monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
    store = open_store(folder_store.address)
    deliver(write(draft=None), store)
    without = read_index(store).models[NAME]
    planned = plan(path := write(), store)
    assert planned.decisions[0].why == f"draft changed: make draft; reuse weights, {CPU}"
    assert [outcome.result for outcome in finish(path, store, planned).outcomes] == ["built"]
    ((name, entry),) = read_index(store).models.items()
    assert {file.path for file in entry.files} - {file.path for file in without.files} == {
        f"draft-{name}"
        for name in (
            "params_shard_0.bin",
            "tensor-cache.json",
            "ndarray-cache.json",
            "LICENSE",
            f"{CPU}.so",
        )
    }
    assert (
        entry.memory
        == planned.decisions[0].memory
        == without.memory | {"draft": entry.memory["draft"]}
    )
    assert describe(store, entry)["Draft model"]["Model"] == str(tmp_path / "small")
    sbom = kiln("show", NAME, "--store", store.address, "--sbom").stdout
    assert entry.draft.source.commit in sbom

    folder = modelkiln.pull(
        name, store=store.address, output=tmp_path / "out", public_key=public
    ).folder
    said, loaded = [], []
    for options in ([], ["--no-speculation"]):
        with serving(folder, "--public-key", public, *options) as client:
            said.append(text_of(ask(client, "abcdefghijklmnopqrstuvwxyz", max_tokens=60)))
            (runner,) = psutil.Process(client.process.pid).children()
            loaded.append(any(f"draft-{CPU}.so" in part.path for part in runner.memory_maps()))
    assert (said[0], loaded) == (said[1], [True, False])
    (folder / "draft-params_shard_0.bin").write_bytes(b"damaged")
    assert "draft-params_shard_0.bin" in kiln("chat", folder, "Hi", expect=2).stderr

    gc.collect(store, 1, timedelta(minutes=-1), dry_run=False)
    assert why(path, store) == "up to date"
    assert why(write(system_message="Be brief."), store).endswith(f"reuse weights, {CPU}, draft")
    edit_tensors(tmp_path / "small", lambda tensors: tensors["model.norm.weight"].fill(2))
    assert why(write(), store) == f"draft changed: make draft; reuse weights, {CPU}"


def test_each_builder_adds_its_library_of_it_and_a_device_pulls_only_its_own(
    write, folder_store, tmp_path, monkeypatch
):
    monkeypatch.setenv("KILN_BUILDERS", '{"edge": {"image": "edge"}}')
    private, public = key_pair(tmp_path, "key")
    monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
    store, edge = open_store(folder_store.address), {"edge": this_toolchain()}
    path = write(targets=[CPU, {"target": OTHER, "builder": "edge"}])
    assert not finish(path, store, plan(path, store, builders=edge)).failures
    libraries = {f.path for f in read_index(store).models[NAME].files if f.path.endswith(".so")}
    assert libraries == {f"{p}{target}.so" for p in ("", "draft-") for target in (CPU, OTHER)}
    folder = modelkiln.pull(
        NAME, store=store.address, output=tmp_path / "out", public_key=public
    ).folder
    assert {path.name for path in folder.glob("*.so")} == {f"{CPU}.so", f"draft-{CPU}.so"}
    kiln("verify", folder, KILN_PUBLIC_KEY=public)


def test_it_counts_towards_what_must_fit_a_device(write, folder_store):
    kiosk = {"name": "kiosk", "target": CPU, "usable_memory": "1GB", "bandwidth": "10 GB/s"}
    alone, both = (
        plan(write(devices=[kiosk], **more), folder_store).decisions[0]
        for more in ({"draft": None}, {})
    )
    needed = alone.devices[0].needed_bytes
    assert both.devices[0].needed_bytes == needed + both.memory["draft"]
    just_enough = [kiosk | {"usable_memory": f"{needed}B"}]
    assert plan(write(devices=just_enough, draft=None), folder_store).decisions[0].job
    assert ", draft model " in refusal(write(devices=just_enough), folder_store)


def test_one_that_cannot_serve_is_refused_with_its_cause(write, folder_store, tmp_path):
    assert "it would save no time" in refusal(write(quantization="q4f16_1"), folder_store)
    write_tokenizer(
        tmp_path / "small", special=("<unk>", "</s>", "<s>", "<|im_start|>", "<|im_end|>")
    )
    assert (
        f"Its draft, {tmp_path / 'small'}: its tokenizer is not the model's: 2 of their tokens "
        "differ. '<s>' is 1 in the model's, and 2 in the draft's."
    ) in refusal(write(), folder_store)
    edit_json(tmp_path / "small" / "config.json", model_type="olmo")
    for draft, cause in (
        ("small", "a draft model needs the tvm compiler"),
        ("absent", "Check the path"),
    ):
        assert cause in refusal(path := write(draft=draft), folder_store)
        assert cause in kiln_json("check", path, expect=2)[0]["refusals"][0]


def test_one_that_fails_to_build_publishes_nothing(write, folder_store, tmp_path):
    edit_tensors(
        tmp_path / "small", lambda tensors: tensors["model.norm.weight"].fill(float("nan"))
    )
    (outcome,) = deliver(write(), folder_store).outcomes
    assert (outcome.result, read_index(folder_store).models) == ("failed", {})
    assert "Its draft" in outcome.detail
    assert "holds NaN" in outcome.detail
