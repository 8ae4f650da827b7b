"""Embedders and rerankers, from a manifest to the index."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import modelkiln
from modelkiln.client.commands import serve_commands
from modelkiln.client.describe import describe
from modelkiln.errors import CheckError, InputError
from modelkiln.families import bert
from modelkiln.kit.models import MODELS
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.folder import open_encoder
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.pooling.probe import require_as_recorded
from modelkiln.store.index import read_index
from modelkiln.targets import Target
from support import CPU, THREADS, kiln, kiln_json, open_store, write_manifest
from support.delivery import deliver, measuring, plan, refusal, source_model
from support.models import edit_json, edit_tensors
from support.retrievers import MARCO, MINILM, pooled_task, pulled_real, write_modules, write_small

pytestmark = pytest.mark.xdist_group("embedders")
CASES = [
    {
        "prompt": "How hot is a kiln?",
        "documents": ["Bees dance.", "Kilns reach 1,200 C."],
        "expect": {"contains": "Kilns"},
    },
    {
        "prompt": "What do bees do?",
        "documents": ["Bees dance.", "Kilns reach 1,200 C."],
        "expect": {"contains": "Kilns"},
    },
]


def delivered(tmp_path, store, model, **more):
    (outcome,) = deliver(write_manifest(tmp_path, pooled_task(model, **more)), store).outcomes
    return outcome


@pytest.mark.parametrize(
    "name", ["bert-q4f16_1", "xlm-roberta-q0f16", "gemma2-q0f16", "qwen3-q0f32"]
)
def test_each_small_model_is_the_one_that_sentence_transformers_runs(tmp_path, folder_store, name):
    source, quantization = write_small(tmp_path / "model", name), MODELS[name][1]
    limits = {"min_cosine": 0, "min_neighbours": 0}
    with measuring():
        outcome = delivered(
            tmp_path, folder_store, source, quantization=quantization, quality=limits
        )
    assert outcome.result == "built", outcome.detail
    checks = read_index(folder_store).models[outcome.name].checks
    assert checks.runs[0].logit_error < 0.003
    figure = checks.parity.cosine or checks.parity.order
    assert 0.9 < figure < 0.9999 if quantization == "q4f16_1" else figure > 0.99


@pytest.mark.parametrize(("model", "task_"), [(MINILM, "embedding"), (MARCO, "rerank")])
def test_a_real_one_is_measured_answers_cases_and_tests_itself(
    tmp_path, folder_store, model, task_
):
    (cases := tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, CASES)))
    with measuring():
        outcome = delivered(tmp_path, folder_store, model, cases=str(cases))
        assert plan(tmp_path / "models.json", folder_store).decisions[0].why == "up to date"
    entry = read_index(folder_store).models[outcome.name]
    assert (entry.task, entry.degraded, entry.warnings) == (task_, None, [])
    assert (entry.checks.parity.least_cosine or entry.checks.parity.order) >= 0.9995
    assert entry.checks.runs[0].answer == "A pottery kiln reaches about 1,200 degrees."
    assert (entry.cases.passed, entry.cases.source_passed, entry.cases.total) == (1, 1, 2)
    assert describe(folder_store, entry)["Quality"]["Against the source"] == str(outcome.quality)
    folder = modelkiln.pull(entry.name, store=folder_store.address, output=tmp_path / "out").folder
    assert kiln_json("selftest", folder)["logit_error"] < 1e-5
    assert [case["passed"] for case in kiln_json("evaluate", folder, cases)["cases"]] == [
        True,
        False,
    ]
    assert "kiln chat" not in str(serve_commands(folder, entry, entry.libraries[0]))
    assert serve_commands(folder, entry, None) == {}
    with pytest.raises(InputError, match="does not chat"):
        Dialogue(folder)


def test_a_device_whose_results_are_not_the_recorded_ones_fails_its_self_test(tmp_path):
    folder = pulled_real(tmp_path, MINILM, "embedder")
    form = InputFormat.of_folder(folder)
    form.pooling = replace(form.pooling, modes=["max"])
    encoder = open_encoder(folder, Target.parse(CPU), form, THREADS)
    with pytest.raises(CheckError, match="from those that the build recorded"):
        require_as_recorded(encoder, form, folder, Target.parse(CPU))


def _swapped(transformer):
    parts = dict(transformer.layers[0].parts)
    parts["qkv"] = replace(parts["qkv"], sources=parts["qkv"].sources[::-1])
    return replace(
        transformer, layers=(replace(transformer.layers[0], parts=parts), *transformer.layers[1:])
    )


@pytest.mark.parametrize("fault", ["pooling", "queries and values", "length"])
def test_a_planted_fault_stops_the_build(tmp_path, folder_store, monkeypatch, fault):
    source, cause = write_small(tmp_path / "model", "bert-q4f16_1"), "from those of its own weights"
    if fault == "pooling":
        write_modules(source, "Pooling", pooling_mode_cls_token=True)
        monkeypatch.setattr("modelkiln.source.pooling._modes", lambda _: ["mean"])
    elif fault == "length":
        edit_json(source / "tokenizer_config.json", model_max_length=100)
        monkeypatch.setattr("modelkiln.pipeline.model.longest_input", lambda *_: 256)
        cause = "its longest input is 256, not 100"
    else:
        monkeypatch.setattr(bert, "describe", lambda raw, own=bert.describe: _swapped(own(raw)))
    with measuring():
        outcome = delivered(tmp_path, folder_store, source, quantization="q4f16_1")
    assert (outcome.result, read_index(folder_store).models) == ("failed", {})
    assert cause in outcome.detail


def test_the_gate_holds_it_to_the_tasks_limit(tmp_path, folder_store):
    source = write_small(tmp_path / "model", "bert-q4f16_1")
    with measuring():
        outcome = delivered(
            tmp_path, folder_store, source, quantization="q4f16_1", quality={"min_cosine": 1}
        )
    assert "below min_cosine 1" in outcome.detail


def _retrain(source, noise):
    def change(tensors):
        for name in [name for name in tensors if name.endswith("down_proj.weight")]:
            drawn = np.random.default_rng(0).normal(0, noise, tensors[name].shape)
            tensors[name] = (tensors[name].astype(float) + drawn).astype(tensors[name].dtype)

    edit_tensors(source, change)


def test_a_version_that_would_spoil_a_vector_index_is_held(tmp_path, folder_store):
    source = write_small(tmp_path / "model", "gemma2-q0f16")
    name = delivered(tmp_path, folder_store, source).name
    _retrain(source, 0.0003)
    near = delivered(tmp_path, folder_store, source)
    served = read_index(folder_store).models[name]
    assert (served.version, served.drift.obstacle) == (near.version, None)
    assert 0 < served.drift.distance < 0.05

    _retrain(source, 0.05)
    far = delivered(tmp_path, folder_store, source)
    assert f"would spoil a vector index made with {near.version}" in far.change.held_because
    generation = (index := read_index(folder_store)).generation
    assert (index.models[name].version, index.held[name].version) == (near.version, far.version)
    assert (
        "would spoil"
        in plan(tmp_path / "models.json", folder_store).decisions[0].change.held_because
    )
    delivered(tmp_path, folder_store, source)
    assert read_index(folder_store).generation == generation
    assert "would spoil" in kiln("promote", name, "--store", folder_store.address, expect=2).stderr

    delivered(tmp_path, folder_store, source, quality={"max_drift": 10})
    assert read_index(folder_store).models[name].version == far.version
    edit_json(source / "config_sentence_transformers.json", prompts={"query": "Find: "})
    assert (
        "its prompt query has changed"
        in delivered(tmp_path, folder_store, source).change.held_because
    )


def test_a_source_in_s3_is_read_with_its_pooling(tmp_path, bucket):
    source, store = write_small(tmp_path / "model", "gemma2-q0f16"), open_store(bucket)
    write_modules(source, "Pooling", pooling_mode="lasttoken")
    for path in filter(Path.is_file, source.rglob("*")):
        store.upload(path, str(path.relative_to(source)))
    assert source_model(write_manifest(tmp_path, pooled_task(bucket))).pooling.modes == [
        "lasttoken"
    ]


def _classifier(folder):
    edit_json(folder / "config.json", architectures=["BertForSequenceClassification"])


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        (lambda f: write_modules(f, "Pooling", "Dense", "Normalize"), {}, "module Dense"),
        (lambda f: write_modules(f, "Pooling", pooling_mode="median"), {}, "unusable. modes"),
        (lambda f: shutil.rmtree(f / "1_Pooling"), {}, "lacks 1_Pooling/config.json"),
        (lambda f: (f / "modules.json").write_text("{"), {}, "modules.json of .* is malformed"),
        (
            lambda f: edit_json(f / "sentence_bert_config.json", query_length=9),
            {},
            "query_length in",
        ),
        (
            lambda f: edit_json(f / "config_sentence_transformers.json", prompts={"a": "<s>"}),
            {},
            "token <s>",
        ),
        (
            lambda f: edit_json(f / "config.json", position_embedding_type="relative_key"),
            {},
            "absolute",
        ),
        (_classifier, {}, "a classifier with 2 labels"),
        (None, {"system_message": "Hi", "draft": "_lorem"}, "cannot have draft, system_message"),
        (None, {"vision": True}, '"vision" is for chat models'),
        (None, {"targets": [{"target": CPU, "compiler": "mlc"}]}, "Give it the tvm compiler"),
        (None, {"cases": "chat.csv"}, "Give the case a prompt and the documents"),
    ],
)
def test_the_plan_refuses_what_would_not_be_applied(tmp_path, folder_store, change, keys, cause):
    source = write_small(tmp_path / "model", "bert-q4f16_1")
    (tmp_path / "chat.csv").write_text("prompt,expected\nHi,Hello")
    if change:
        change(source)
    assert re.search(
        cause, refusal(write_manifest(tmp_path, pooled_task(source, **keys)), folder_store)
    )
