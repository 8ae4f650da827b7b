import shutil
import tracemalloc
import warnings

import numpy as np
import pytest
import torch

import modelkiln
from modelkiln.errors import InputError
from modelkiln.manifest.builds import Whereabouts
from modelkiln.quantization.plain import convert
from modelkiln.reference import texts
from modelkiln.reference.layerwise import Loaded, Network, source_reader, start_torch
from modelkiln.reference.original import Original
from modelkiln.reference.pretrained import lay_out
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.probe import divergence, relative_error
from modelkiln.settings import load_settings
from modelkiln.source import open_model
from modelkiln.store.index import read_index
from modelkiln.weights.design import own_design
from modelkiln.weights.kernels import Kernels
from support import CPU, THREADS, kiln, open_store, reference, task, write_manifest
from support.adapters import train_lora
from support.delivery import deliver, measuring, plan, refusal
from support.models import SMOLLM, edit_json, shard_bytes, upload, write_model, write_tokenizer

IDS = reference.SEQUENCES[0]
TABLES = ["embed_tokens", "lm_head"]
AS_ONE = {"ensure_weight_tying": True}
MORE = {"rows": 520}
KINDS = {
    "llama": ("llama3", {}),
    "gpt2's Conv1D": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {"target_modules": ["query_key_value", "lm_head"]}),
    "rsLoRA with patterns": (
        "qwen2",
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 1}},
    ),
    "DoRA": ("phi3", {"use_dora": True}),
    "DoRA on a Conv1D": ("gpt2", {"use_dora": True}),
    "biases and norms": ("qwen2", {"bias": "all", "modules_to_save": ["input_layernorm"]}),
    "on tied tables": ("llama3", {"target_modules": TABLES}),
    "tied tables, trained apart": ("llama3", {"modules_to_save": TABLES}),
    "tied tables, trained as one": ("llama3", {"modules_to_save": TABLES} | AS_ONE),
    "one LoRA on both tied tables": ("llama3", {"target_modules": TABLES} | AS_ONE),
    "more tokens": ("llama2", MORE),
    "more tied tokens": ("llama3", MORE),
    "more tokens, saved whole": ("llama2", MORE | {"modules_to_save": TABLES}),
    "more tied tokens, saved apart": ("llama3", MORE | {"modules_to_save": TABLES}),
    "more tied tokens, saved as one": ("llama3", MORE | {"modules_to_save": TABLES} | AS_ONE),
    "more tied tokens, embedding saved": ("llama3", MORE | {"modules_to_save": TABLES[:1]}),
    "more tied tokens, head saved": ("llama3", MORE | {"modules_to_save": TABLES[1:]}),
    "more tokens, a LoRA and a saved head": (
        "llama2",
        MORE | {"target_modules": TABLES[:1], "modules_to_save": TABLES[1:]},
    ),
    "more tokens in a GPT-2": ("gpt2", MORE | {"modules_to_save": ["wte", "lm_head"]}),
}


def opened(model, adapter=None):
    return open_model(Whereabouts(str(model), None, adapter and str(adapter)), load_settings())


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base")


@pytest.fixture
def adapter(base, tmp_path):
    train_lora(base, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_model_gives_the_logits_of_peft(tmp_path, kind):
    name, options = KINDS[kind]
    base = write_model(tmp_path / "base", name)
    expected = reference.logits(train_lora(base, tmp_path / "adapter", **options), IDS)
    source = opened(base, tmp_path / "adapter")
    transformer = own_design(source.config, "q0f32", {}, None).transformer
    network = Network(source.config, transformer, start_torch(1))
    read = source_reader(transformer, source.tensors(), Kernels(load_settings().cache))
    merged = Loaded(network, read)
    states = merged.hidden_states(torch.tensor([IDS]))
    np.testing.assert_allclose(merged.logits(states[0], 0), expected, atol=2e-3)
    assert abs(reference.logits(reference.source_model(base), IDS) - expected[:, :512]).max() > 0.1


def test_merging_holds_a_block_of_rows_and_no_whole_tensor(tmp_path):
    base = write_model(tmp_path / "base", intermediate_size=2**16, num_hidden_layers=1)
    train_lora(base, tmp_path / "adapter", target_modules=["up_proj"])
    source, settings = opened(base, tmp_path / "adapter"), load_settings()
    transformer, tensors = (
        own_design(source.config, "q4f16_1", {}, None).transformer,
        source.tensors(),
    )
    Kernels(settings.cache)
    tracemalloc.start()
    convert(transformer, tensors, "q4f16_1", tmp_path, settings.model_copy(update={"threads": 1}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**16 * 128 / 2


def test_an_adapter_alone_finds_its_base_and_both_are_recorded(hub, base, adapter, folder_store):
    first = hub.push("org/base", base)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/base")
    (adapter / "README.md").write_text("---\nlicense: llama3.2\n---\n")
    tasks = [
        {"model_id": "a", "adapter": str(adapter), "quantized": True},
        task(adapter, "b"),
        task("HF://org/base", "c", adapter=str(adapter), license="acme-internal"),
    ]
    path = write_manifest(base.parent, *tasks)
    a, b, c = (decision.job for decision in plan(path, folder_store).decisions)
    assert a.weights.key == b.weights.key == c.weights.key
    assert (a.origin.base_model, a.origin.base_commit) == ("HF://org/base", first)
    assert (a.origin.adapter, a.origin.license) == (str(adapter), "llama3.2")
    assert c.origin.license == "acme-internal"
    edit_json(base / "generation_config.json", top_p=0.5)
    hub.push("org/base", base)
    assert open_model(a.spec.whereabouts, load_settings(), a.pins).commit == a.origin.commit
    assert plan(path, folder_store).decisions[0].job.weights.key != a.weights.key


def test_a_fine_tunes_card_gives_its_licence_and_base(base, folder_store):
    card = "---\nlicense: mit\nbase_model:\n- org/base\n---\n# Mine"
    (base / "README.md").write_text(card, "utf-16", newline="\r\n")
    origin = plan(write_manifest(base, task(base)), folder_store).decisions[0].job.origin
    assert (origin.license, origin.base_model) == ("mit", "org/base")
    (base / "README.md").write_text(f"{card}, café", "cp1252")
    assert opened(base).license == "mit"
    (base / "README.md").write_text("---\nlicense: [\n---\n")
    assert opened(base).license is None


def test_an_adapter_from_elsewhere_cannot_name_a_folder_of_this_machine(hub, base, adapter):
    assert opened(adapter).base.label == str(base)
    hub.push("org/adapter", adapter)
    with pytest.raises(InputError, match=r'neither on the Hub nor here\. Give the base as "model"'):
        opened("HF://org/adapter")


def test_an_adapter_beside_its_base_is_merged_or_passed_over_only_on_request(
    base, adapter, tmp_path, folder_store
):
    def weights(*arguments):
        kiln("convert", *arguments, "--quantization", "q0f16", "--output", tmp_path / "out")
        return shard_bytes(tmp_path / "out")

    plain, merged = weights(base), weights(adapter)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    assert "LoRA adapter beside" in refusal(write_manifest(tmp_path, task(base)), folder_store)
    assert (
        weights(base, "--adapter", base) == merged != plain == weights(base, "--adapter", "false")
    )


def test_the_adapters_tokenizer_template_and_licence_are_delivered(base, adapter):
    write_tokenizer(adapter, ["<unk>", "<s>", "</s>", "<mine>"])
    (base / "chat_template.jinja").write_text("the base's")
    for folder in (base, adapter):
        (folder / "LICENSE").write_text(folder.name)
    source = opened(base, adapter)
    folder = source.fetch(source.small_files)
    assert "<mine>" in (folder / "tokenizer.json").read_text()
    assert not (folder / "chat_template.jinja").exists()
    assert [(folder / name).read_text() for name in source.licence_files] == ["base", "adapter"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "not that of a LoRA (peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"r": 8}, "call for floats of {'A': (8,"),
        ({"use_dora": True}, "magnitude_vector"),
        ({"rank_pattern": {"(": 2}}, "not that of a LoRA (rank_pattern"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(base, adapter, folder_store, change, cause):
    edit_json(adapter / "adapter_config.json", **change)
    assert cause in refusal(write_manifest(base, task(base, adapter=str(adapter))), folder_store)


def test_an_adapter_of_another_model_is_refused(adapter, tmp_path, folder_store):
    def why(**changes):
        other = write_model(tmp_path / "other", **changes)
        return refusal(write_manifest(tmp_path, task(other, adapter="adapter")), folder_store)

    assert "no place for the adapter's base_model.model.model.layers.1" in why(num_hidden_layers=1)
    assert "trained on this model" in why(intermediate_size=64)
    assert "is no PEFT adapter" in refusal(
        write_manifest(tmp_path, task("other", adapter="other")), folder_store
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_builds_reference_reads_an_adapter_as_peft_does(tmp_path, kind):
    name, options = KINDS[kind]
    base = write_model(tmp_path / "base", name)
    expected = reference.logits(train_lora(base, tmp_path / "adapter", **options), IDS)
    (tmp_path / "view").mkdir()
    source = opened(base, tmp_path / "adapter")
    view = lay_out(source, tmp_path / "view", weights=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        original = Original(view, expected.shape[1], start_torch(1))
        logits = original.logits(original.hidden_states(torch.tensor([IDS]))[0], 0)
    assert relative_error(logits.numpy(), expected) < 0.02  # saved modules are rounded to bfloat16


@pytest.mark.xdist_group("gate")
def test_a_lora_on_a_real_model_from_s3_gives_the_logits_of_pefts_own_merge(bucket, tmp_path):
    base = SMOLLM.removeprefix("HF://")
    trained = train_lora(base, tmp_path / "adapter", spread=0.02, r=8, lora_alpha=16)
    address = upload(tmp_path / "adapter", f"{bucket}-sources/acme")
    (tmp_path / "text.txt").write_text(texts.evaluation(None).content[:1400])
    wanted = {
        "model_id": "acme",
        "adapter": address,
        "quantized": False,
        "evaluation_text": "text.txt",
    }
    store = open_store(bucket)
    with measuring(), reference.short_answers():
        (outcome,) = deliver(write_manifest(tmp_path, wanted), store).outcomes
    assert outcome.result == "built", outcome.detail
    folder = modelkiln.pull(outcome.name, store=bucket, output=tmp_path / "pulled").folder
    ids = Dialogue(folder).prompt("Who makes the best anvils?")
    ours = Model(folder, folder / f"{CPU}.so", threads=THREADS).logits_after(ids)
    with trained.disable_adapter():
        unmerged = reference.logits(trained, ids)[-1]
    merged = reference.logits(trained.merge_and_unload(), ids)[-1]
    assert (divergence(ours, merged) < 1e-4, relative_error(ours, merged) < 0.005) == (True, True)
    assert divergence(ours, unmerged) > 0.01
    assert outcome.quality.kl < 1e-4
    origin = read_index(store).models[outcome.name].source
    assert (origin.adapter, origin.base_model, origin.license) == (address, SMOLLM, "apache-2.0")
