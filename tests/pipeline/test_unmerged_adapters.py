"""A task's adapters: built, checked, delivered and served with their base, or refused."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

import numpy as np
import openai
import pytest

import modelkiln
from modelkiln.errors import CheckError, ManifestError
from modelkiln.libtvm import offers
from modelkiln.manifest import load_manifest
from modelkiln.manifest.schema import MAX_ADAPTERS
from modelkiln.pipeline.build_plan import BuildPlan
from modelkiln.runtime import selftest
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.engine import lora
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.folder import check_folder
from modelkiln.runtime.probe import relative_error
from modelkiln.source.lora import LoraConfig
from modelkiln.store import builds, gc, promotion
from modelkiln.store.index import read_index
from modelkiln.weights.change_of_basis import ChangeOfBasis
from support import CPU, CUDA, THREADS, kiln, kiln_json, open_store, task, write_manifest
from support.adapters import train_lora
from support.cases import write_cases
from support.delivery import deliver, finish, measuring, plan, refusal, this_toolchain
from support.models import edit_json, upload, write_model, write_tokenizer
from support.reference import SEQUENCES, logits, short_answers
from support.serving import serving, text_of
from support.versions import key_pair
from support.web import Web

pytestmark = pytest.mark.xdist_group("adapters")
NAME = "tiny-q4f16_1-MLC"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def write(tmp_path):
    """A base with two adapters, of which one changes only two matrices in a layer."""
    base = write_model(tmp_path / "base", "llama2")
    edit_json(base / "tokenizer_config.json", chat_template=CHATML, eos_token="<|im_end|>")
    train_lora(base, tmp_path / "support", spread=0.03)
    train_lora(base, tmp_path / "legal", r=3, target_modules=["q_proj", "v_proj"])
    usual = {"conv_template": None, "adapters": {"support": "support", "legal": "legal"}}
    return lambda **more: write_manifest(tmp_path, task("base", **usual | more))


def retrain(tmp_path, name="support", **options):
    shutil.rmtree(tmp_path / name)
    return train_lora(tmp_path / "base", tmp_path / name, **{"spread": 0.03, "seed": 1} | options)


def served(store):
    return read_index(store).models[NAME]


def failure(path, store):
    (outcome,) = deliver(path, store).outcomes
    assert (outcome.result, read_index(store).models) == ("failed", {})
    return outcome.detail


def test_a_request_chooses_its_adapter_and_an_unknown_one_is_never_the_base(
    write, folder_store, tmp_path, monkeypatch
):
    private, public = key_pair(tmp_path, "key")
    monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
    store = open_store(folder_store.address)
    (tmp_path / "legal" / "LICENSE").write_text("Its own terms.")
    legal = {"source": "legal", "system_message": "Cite the law.", "license": "acme-1.0"}
    assert not deliver(write(adapters={"support": "support", "legal": legal}), store).failures
    pull = {"store": store.address, "output": tmp_path / "out", "public_key": public}
    folder = modelkiln.pull(NAME, **pull).folder
    assert (folder / "adapter-legal.LICENSE").read_text() == "Its own terms."
    assert "modelkiln-0.3" in served(store).libraries[0].needs
    assert offers.lacking(served(store).libraries[0].needs, {offers.FFI, offers.VM}) is None
    sbom = json.loads(kiln("show", NAME, "--store", store.address, "--sbom").stdout)
    parts = {part["bom-ref"]: part for part in sbom["components"]}
    assert parts["adapter legal"]["licenses"] == [{"license": {"name": "acme-1.0"}}]

    with serving(folder, "--public-key", public) as client:

        def said(model, *system):
            messages = [{"role": "system", "content": words} for words in system]
            messages.append({"role": "user", "content": "Hello"})
            how = {"model": model, "temperature": 0, "max_tokens": 20}
            reply = client.chat.completions.create(messages=messages, **how)
            assert reply.model == model
            return text_of(reply), reply.usage.prompt_tokens

        cards = {card.id: card.model_extra.get("parent") for card in client.models.list()}
        assert cards == {NAME: None, "legal": NAME, "support": NAME}
        alone = {model: said(model) for model in cards}
        assert len(set(alone.values())) == 3
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(said, [*cards] * 2)) == [*alone.values()] * 2
        assert alone["legal"] == said("legal", "Cite the law.") != said("legal", "Be brief.")
        assert alone["support"][1] == alone[NAME][1] < alone["legal"][1]
        how = {"prompt": "Hello", "temperature": 0}
        texts = {client.completions.create(model=m, **how).choices[0].text for m in cards}
        assert len(texts) == 3
        for unknown in ("Support", "gpt-4o", ["legal"]):
            with pytest.raises(openai.NotFoundError, match=f"only {NAME}, legal, support"):
                said(unknown)
    chat = ("chat", folder, "Hello", "--max-tokens", 20, "--adapter")
    assert kiln(*chat, "legal").stdout == kiln(*chat, "legal", "--system", "Cite the law.").stdout
    assert kiln(*chat, "legal").stdout != kiln(*chat[:-1], "--system", "Cite the law.").stdout
    assert "It has legal, support." in kiln(*chat, "legl", expect=2).stderr


def test_on_calibrated_weights_retraining_one_builds_and_sends_nothing_else(
    write, folder_store, tmp_path, monkeypatch
):
    monkeypatch.setenv("KILN_CALIBRATION", "light")
    limits, root = {"quality": {"max_kl": 2}}, tmp_path / "device"
    with measuring(), short_answers():
        assert not deliver(write(adapters={}, **limits), folder_store).failures
        without, path = served(folder_store), write(**limits)
        planned = plan(path, folder_store)
        assert planned.decisions[0].why.endswith("adapter legal, adapter support; reuse weights")
        assert not finish(path, folder_store, planned).failures
        first = served(folder_store)
        assert (first.weights.calibrated, first.memory) == (True, planned.decisions[0].memory)
        assert "kiln-basis.npz" not in {file.path for file in first.files}
        for adapter in first.adapters.values():
            assert 0 < adapter.quality.kl < 0.02
        assert first.checks.runs == without.checks.runs

        with Web(tmp_path / "store") as web:

            def fetched():
                web.asked.clear()
                kiln("sync", NAME, "--store", web.url, "--output", root)
                return {name for name, _ in web.asked} - {"index.json"}

            assert {"adapter-legal.npz", "params_shard_0.bin"} <= fetched()
            gc.collect(folder_store, 1, timedelta(minutes=-1), dry_run=False)
            theirs = retrain(tmp_path, r=20, use_rslora=True, spread=0.01)
            (decision,) = (planned := plan(path, folder_store)).decisions
            assert decision.why == (
                "adapter support changed: make adapter support; "
                f"reuse weights, {CPU}, adapter legal"
            )
            (outcome,) = finish(path, folder_store, planned).outcomes
            second = served(folder_store)
            assert not [s for s in outcome.steps if "compile" in s.name or "calibrate" in s.name]
            assert second.adapters["legal"] == first.adapters["legal"]
            new = {"adapter-support.npz", "adapter-support.json", "kiln-build.json"}
            assert fetched() == new
            exact = sum(file.size for file in second.files if file.path in new)
            assert second.bytes_to_fetch(first) == exact
            assert decision.fetch_bytes == pytest.approx(exact, abs=3000)
            assert "A device on the served version will fetch about" in " ".join(decision.remarks)
            trained = sum(p.numel() for name, p in theirs.named_parameters() if "lora_" in name)
            assert exact < 2 * trained + 20_000
            lines = kiln_json("diff", NAME, "--store", folder_store.address)["lines"]
            assert {line["section"] for line in lines} == {"Adapter support", "Size"}
            assert plan(path, folder_store).decisions[0].why == "up to date"
            promotion.rollback(folder_store, NAME, None)
            assert fetched() == set()
            assert check_folder(root / NAME / "current", None, None).record.version == first.version


def test_weights_that_were_stored_without_their_basis_are_calibrated_again(
    write, folder_store, monkeypatch
):
    monkeypatch.setenv("KILN_CALIBRATION", "light")
    with measuring(), short_answers():
        deliver(write(adapters={}, quality={"max_kl": 2}), folder_store)
        key = builds.part_key(served(folder_store).weights.key)
        part = json.loads(folder_store.read(key).data)
        del part["basis"]
        folder_store.write(key, json.dumps(part).encode())
        assert "make weights" in plan(write(), folder_store).decisions[0].why
        assert plan(write(adapters={}, license="mit"), folder_store).decisions[0].job.reuse_weights


def test_a_library_gives_pefts_logits_also_with_a_lora_on_the_output_layer(
    write, folder_store, tmp_path
):
    layers = ["k_proj", "gate_proj", "down_proj", "lm_head"]
    theirs = retrain(tmp_path, target_modules=layers, rank_pattern={"k_proj": 9}, rows=512)
    with measuring(), short_answers():
        assert not deliver(write(adapters={"support": "support"}), folder_store).failures
    folder = modelkiln.pull(NAME, store=folder_store.address, output=tmp_path / "out").folder
    model = Model(folder, folder / f"{CPU}.so", threads=THREADS, adapters=["support"])
    expected = logits(theirs, SEQUENCES[0])[-1]
    ours, base = (model.logits_after(SEQUENCES[0], name) for name in ("support", None))
    with theirs.disable_adapter():
        of_base = relative_error(base, logits(theirs, SEQUENCES[0])[-1])
    assert relative_error(ours, expected) < 1.2 * of_base


def scaled_by(factor):
    real = LoraConfig.rank_and_scale

    def wrong(config, module):
        return real(config, module)[0], factor * real(config, module)[1]

    return patch.object(LoraConfig, "rank_and_scale", wrong)


def loaded_times(factor):
    real = lora._laid_out

    def wrong(term, **how):
        return real(replace(term, b=term.b * factor), **how)

    return patch.object(lora, "_laid_out", wrong)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (scaled_by(1.05), "is not what PEFT adds"),
        (loaded_times(0), "0.00 times the effect"),
        (loaded_times(1.5), "library gives it 1.5"),
        (
            patch.object(ChangeOfBasis, "apply", lambda *a: a[-1]),
            "effect on the calibrated weights",
        ),
    ],
    ids=["scale", "ignored", "library's scale", "basis"],
)
def test_a_fault_stops_the_build_even_in_an_adapter_too_weak_to_change_the_kl(
    write, folder_store, tmp_path, monkeypatch, fault, cause
):
    monkeypatch.setenv("KILN_CALIBRATION", "light" if "calibrated" in cause else "off")
    retrain(tmp_path, spread=0.0005)
    with measuring(), short_answers(), fault:
        said = failure(write(adapters={"support": "support"}), folder_store)
    assert said.startswith("Its adapter support: ")
    assert cause in said


@pytest.mark.parametrize(
    ("spread", "cause"),
    [(0, "multiply to zero"), (1e-6, "less than the"), (float("nan"), "hold NaN")],
)
def test_one_that_was_not_trained_publishes_nothing(write, folder_store, tmp_path, spread, cause):
    retrain(tmp_path, spread=spread)
    with measuring(), short_answers():
        assert cause in failure(write(adapters={"support": "support"}), folder_store)


def test_a_device_whose_library_passes_over_an_adapter_fails_its_self_test(
    write, folder_store, tmp_path
):
    deliver(write(), folder_store)
    folder = modelkiln.pull(NAME, store=folder_store.address, output=tmp_path / "out").folder
    checked = check_folder(folder, None, None)
    with loaded_times(0):
        model = Model(folder, folder / f"{CPU}.so", threads=THREADS, adapters=checked.adapters)
    with pytest.raises(CheckError, match="With the adapter legal, logits are"):
        selftest.require_as_built(model, Dialogue(folder), folder, checked)


def test_each_is_held_to_its_own_cases_however_many_others_pass(write, folder_store, tmp_path):
    easy = [{"prompt": f"Say {n}", "expect": {"not_contains": "zebra"}} for n in range(30)]
    write_cases(tmp_path / "easy.jsonl", [case | {"max_tokens": 9} for case in easy])
    adapters = {"support": {"source": "support", "cases": "own.jsonl"}}
    adapters["legal"] = {"source": "legal", "cases": "easy.jsonl"}
    asked = [{"prompt": f"Question {n}", "max_tokens": 12} for n in range(7)]
    write_cases(tmp_path / "own.jsonl", [case | {"expect": {"equals": "zebra"}} for case in asked])
    strict = write(adapters=adapters, cases="easy.jsonl", quality={"min_pass_rate": 0.8})
    with measuring(), short_answers():
        assert "Its adapter support passes 0 of 7" in failure(strict, folder_store)
        path = write(adapters=adapters, cases="easy.jsonl")
        assert not deliver(path, folder_store).failures
    assert served(folder_store).cases.adapters["support"].source_passed == 0

    folder = modelkiln.pull(NAME, store=folder_store.address, output=tmp_path / "out").folder
    said = kiln_json("evaluate", folder, tmp_path / "own.jsonl", "--adapter", "support")["cases"]
    taught = (c | {"expect": {"equals": s["answer"]}} for c, s in zip(asked, said, strict=True))
    write_cases(tmp_path / "own.jsonl", taught)
    assert deliver(path, folder_store).outcomes[0].cases.adapters["support"].passed == 7
    retrain(tmp_path, spread=0.1)
    (outcome,) = deliver(path, folder_store).outcomes
    assert "lost 7 and won 0 of 7 cases of the adapter support" in outcome.change.held_because
    assert "Lost: support: " in kiln("diff", NAME, "--store", folder_store.address).stdout


def test_a_named_builder_adds_its_library_once_and_is_not_needed_again(
    write, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("KILN_BUILDERS", '{"edge": {"image": "edge"}}')
    store, edge = open_store(bucket), {"edge": this_toolchain()}
    adapters = {"support": upload(tmp_path / "support", f"{bucket}/loras/support")}
    path = write(adapters=adapters, targets=[{"target": CPU, "builder": "edge"}])
    assert load_manifest(path).builds[0].reads_s3
    planned = plan(path, store, builders=edge)
    assert (planned.decisions[0].builders, finish(path, store, planned).failures) == (["edge"], [])
    first = served(store)
    retrain(tmp_path)
    upload(tmp_path / "support", adapters["support"])
    planned = plan(path, store, builders=edge)
    assert (planned.decisions[0].builders, finish(path, store, planned).failures) == ([], [])
    assert served(store).base_files == first.base_files
    assert served(store).files_of("support") != first.files_of("support")


def test_they_count_towards_what_must_fit_a_device(write, folder_store):
    kiosk = {"name": "kiosk", "target": CPU, "usable_memory": "1GB", "bandwidth": "10 GB/s"}
    (decision,) = plan(write(devices=[kiosk]), folder_store).decisions
    needed = decision.devices[0].needed_bytes
    assert needed == sum(decision.memory.values())
    too_small = [kiosk | {"usable_memory": f"{needed - 1}B"}]
    assert ", adapters " in refusal(write(devices=too_small), folder_store)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "it is a DoRA"),
        ({"rows": 520}, "it has 520 tokens, and the base 512"),
        ({"modules_to_save": ["norm"]}, "it has modules_to_save (norm)"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens, which is no linear layer"),
        ({"r": 257, "target_modules": ["q_proj"]}, "its rank is 257"),
    ],
)
def test_one_that_cannot_be_kept_apart_is_refused(write, folder_store, tmp_path, options, cause):
    retrain(tmp_path, **options)
    said = refusal(write(), folder_store)
    assert said.startswith("Its adapter support: ")
    assert cause in said
    assert "To merge it" in said


def test_one_of_another_base_or_other_prompts_is_refused(write, folder_store, tmp_path):
    base, config = tmp_path / "base", tmp_path / "support" / "adapter_config.json"
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / name, config.parent)
    assert plan(write(), folder_store).decisions[0].warnings == []
    edit_json(config.with_name("tokenizer_config.json"), chat_template=f"Hi. {CHATML}")
    assert "another chat template" in refusal(write(), folder_store)
    write_tokenizer(config.parent, size=300)
    assert "other tokens than the base's" in refusal(write(), folder_store)

    retrain(tmp_path)
    edit_json(config, base_model_name_or_path="acme/unknown")
    assert (
        "names 'acme/unknown' as its base" in plan(write(), folder_store).decisions[0].warnings[0]
    )
    twin = train_lora(base, tmp_path / "spare").merge_and_unload()
    twin.save_pretrained(tmp_path / "twin")
    edit_json(config, base_model_name_or_path=str(tmp_path / "twin"))
    assert "trained on another base, " in refusal(write(), folder_store)
    train_lora(write_model(tmp_path / "other", "llama2", intermediate_size=64), config.parent)
    assert "trained on another base: its tensors" in refusal(write(), folder_store)


def test_one_on_the_hub_is_pinned_and_must_name_its_base(write, folder_store, tmp_path, hub):
    hub.push("acme/Base-1B", tmp_path / "base")
    path = write_manifest(
        tmp_path, task("HF://acme/Base-1B", adapters={"legal": "HF://acme/legal"})
    )

    def decide(base):
        edit_json(tmp_path / "legal" / "adapter_config.json", base_model_name_or_path=base)
        commit = hub.push("acme/legal", tmp_path / "legal")
        return commit, plan(path, folder_store).decisions[0]

    for base in ("unsloth/base-1B-bnb-4bit", "/cache/models--acme--Base-1B/snapshots/1a2b/", None):
        commit, decision = decide(base)
        legal = decision.job.adapters["legal"]
        assert (legal.commit, legal.license, legal.warnings) == (commit, "mit", [])
    assert "trained on another base, 'acme/Base-1B-Chat'" in decide("acme/Base-1B-Chat")[1].why


def test_what_no_library_can_apply_is_refused_without_a_network(write, folder_store, tmp_path):
    write_model(tmp_path / "experts", "qwen3_moe")
    for changes, cause in (
        ({"targets": [{"target": CUDA, "compiler": "mlc"}]}, "has the mlc compiler"),
        ({"model": "experts"}, "this has experts"),
        ({"adapters": {"legal": "absent"}}, "Its adapter legal: "),
    ):
        manifest = json.loads(write().read_text())["tasks"][0] | changes
        assert cause in refusal(path := write_manifest(tmp_path, manifest), folder_store)
        assert cause in kiln_json("check", path, expect=2)[0]["refusals"][0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"adapters": {"a b": "legal"}}, "not a plain name"),
        ({"adapters": {"Legal": "legal", "legal": "legal"}}, "differ only in case"),
        ({"adapters": {NAME: "legal"}}, "Rename that adapter"),
        ({"adapters": {"legal": {"sorce": "legal"}}}, "source"),
        ({"adapters": ["legal"]}, "adapters"),
        ({"adapters": {f"a{n}": "legal" for n in range(MAX_ADAPTERS + 1)}}, "at most 64"),
        ({"adapter": "legal"}, "not both"),
        ({"gen_config_only": True}, "Remove gen_config_only"),
    ],
)
def test_a_faulty_entry_is_named(tmp_path, changes, cause):
    with pytest.raises(ManifestError, match=cause):
        load_manifest(write_manifest(tmp_path, task(**{"adapters": {"legal": "legal"}} | changes)))


def test_the_most_that_a_task_may_have_fit_in_a_pods_argument(write, folder_store):
    random = np.random.default_rng(0)
    adapters = {
        f"customer-{n}": {"source": "legal", "system_message": random.bytes(150).hex()}
        for n in range(MAX_ADAPTERS)
    }
    path = write(adapters=adapters, overrides={"q4f16_1": {"context_window_size": 1024}})
    job = plan(path, folder_store).decisions[0].job
    assert len(job.encode()) < 2**16
    assert BuildPlan.load(job.encode()) == job
