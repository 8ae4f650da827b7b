"""Small vision models, from a manifest to a server, beside transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import modelkiln
from modelkiln.cases.results import read_results
from modelkiln.errors import CheckError
from modelkiln.kit.checks import ACTIVE
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.messages import ConversationError
from modelkiln.runtime.chat.picture import with_placeholders
from modelkiln.runtime.folder import check_folder, open_model
from modelkiln.runtime.image_probe import prefill_with_tiles
from modelkiln.runtime.probe import relative_error
from modelkiln.runtime.selftest import require_as_built
from modelkiln.runtime.shards import read_shards
from modelkiln.store.case_keys import results_key
from modelkiln.store.index import read_index
from modelkiln.targets import Target
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.formats import QUANTIZATIONS
from modelkiln.weights.packing import read_rows
from support import CPU, THREADS, kiln, open_store, write_manifest
from support.delivery import deliver, measuring, plan, refusal, source_model
from support.models import edit_json, edit_tensors
from support.reference import short_answers
from support.serving import serving
from support.vision import as_url, seeing_task, showing, speckled, write_seeing

pytestmark = pytest.mark.xdist_group("vision")
WIDE, TALL = speckled(90, 40), speckled(30, 70, seed=1)


@pytest.fixture(scope="module", params=["idefics3", "gemma3"])
def built(request, tmp_path_factory):
    base = tmp_path_factory.mktemp(request.param)
    source, store = write_seeing(base / "model", request.param), open_store(base / "store")
    case = {"messages": showing(as_url(WIDE)), "max_tokens": 6, "expect": {"not_contains": "kiln"}}
    (base / "cases.jsonl").write_text(json.dumps(case))
    with measuring():
        (outcome,) = deliver(
            write_manifest(base, seeing_task(source, cases="cases.jsonl")), store
        ).outcomes
    assert outcome.result == "built", outcome.detail
    folder = modelkiln.pull(outcome.name, store=store.address, output=base / "out").folder
    return SimpleNamespace(
        source=source, store=store, folder=folder, entry=read_index(store).models[outcome.name]
    )


def test_it_is_measured_after_a_photograph_and_answers_a_case_as_its_source_does(built):
    entry = built.entry
    assert (entry.vision, entry.checks.image_kl < 1e-4, entry.memory["vision"] > 0) == (True,) * 3
    (result,) = read_results(
        built.store, results_key(entry.name, entry.version, entry.cases.digest)
    )
    assert result.version.answer == result.source.answer
    assert result.version.answer.content


def test_two_images_give_the_logits_of_transformers_whole_model(built):
    dialogue, messages = Dialogue(built.folder), showing(as_url(WIDE), as_url(TALL))
    prompt, tiles = dialogue.prompt_with_tiles(messages)
    processor = getattr(transformers, f"{built.entry.source.model_type.title()}Processor")
    images = getattr(transformers, processor.__name__.replace("Processor", "ImageProcessorPil"))
    own = json.loads((built.source / "processor_config.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(built.source)
    text = tokenizer.apply_chat_template(
        list(map(with_placeholders, messages)), add_generation_prompt=True, tokenize=False
    )
    processor = processor(images.from_pretrained(built.source), tokenizer, **own)
    given = processor(
        text=text, images=[[WIDE, TALL]], add_special_tokens=False, return_tensors="pt"
    )
    assert given["input_ids"][0].tolist() == prompt
    whole = transformers.AutoModelForImageTextToText.from_pretrained(
        built.source, dtype=torch.float32
    )
    with torch.no_grad():
        expected = whole(**given).logits[0, -1].numpy()
    model = open_model(built.folder, Target.parse(CPU), threads=THREADS, capacity=256)
    assert relative_error(prefill_with_tiles(model, prompt, tiles), expected) < 0.003


def test_a_server_keeps_images_apart_in_its_cache_and_in_a_batch(built):
    same_shape = speckled(90, 40, seed=2)
    asked = [showing(as_url(image)) for image in (WIDE, same_shape, TALL)] + [
        showing(question="Hi")
    ]

    def answer(client, messages):
        reply = client.chat.completions.create(
            model="", messages=messages, max_tokens=5, temperature=0, logprobs=True
        )
        scores = [token.logprob for token in reply.choices[0].logprobs.content]
        return scores, reply.usage.prompt_tokens_details.cached_tokens

    with serving(built.folder) as client:
        with ThreadPoolExecutor(4) as pool:
            together = [scores for scores, _ in pool.map(partial(answer, client), asked)]
        again = [answer(client, messages) for messages in asked[:2]]
    model, dialogue = (
        open_model(built.folder, Target.parse(CPU), threads=THREADS, capacity=256),
        Dialogue(built.folder),
    )
    for messages, scores in zip(asked, together, strict=True):
        logits = prefill_with_tiles(model, *dialogue.prompt_with_tiles(messages))[:ACTIVE]
        model.remove_sequence()
        assert scores[0] == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-3)
    last = dialogue.prompt_with_tiles(asked[0])[1][-1]
    assert together[0] != together[1]
    assert [scores for scores, _ in again] == together[:2]
    assert all(cached >= last.start + last.length for _, cached in again)


def test_text_that_spells_an_image_stays_text_and_low_detail_is_one_tile(built):
    dialogue = Dialogue(built.folder)
    processor, url = dialogue.image_processor, as_url(WIDE)
    forged = processor.placeholder + processor.token * 2
    prompt, tiles = dialogue.prompt_with_tiles(showing(url, question=forged, detail="low"))
    assert (len(tiles), prompt.count(dialogue.tokenizer.token_to_id(processor.token))) == (
        1,
        processor.tokens,
    )
    assert forged in dialogue.tokenizer.decode(prompt)


def test_chat_takes_an_image_and_the_self_test_runs_the_tower(built, tmp_path):
    said = set()
    for number, image in enumerate((WIDE, TALL)):
        image.save(path := tmp_path / f"{number}.webp")
        said.add(kiln("chat", built.folder, "What?", "--image", path, "--max-tokens", "30").stdout)
    assert len(said) == 2
    folder = shutil.copytree(built.folder, tmp_path / "copy")
    checked, shard = check_folder(folder, None, None), folder / "vision-params_shard_0.bin"
    shard.write_bytes(shard.read_bytes()[::-1][1:] + b"\0")
    model = open_model(folder, checked.target, threads=THREADS, capacity=256)
    with pytest.raises(CheckError, match="After an image"):
        require_as_built(model, Dialogue(folder), folder, checked)


def test_gemma_3_is_its_text_model_unless_asked_and_both_share_their_weights(
    tmp_path, folder_store
):
    source = write_seeing(tmp_path / "model", "gemma3")
    text, seeing = (
        plan(write_manifest(tmp_path, seeing_task(source, vision=vision)), folder_store).decisions[
            0
        ]
        for vision in (None, True)
    )
    assert "It is the text model alone" in " ".join(text.notes)
    assert (text.job.weights.key, "vision" in text.memory) == (seeing.job.weights.key, False)
    assert text.key != seeing.key
    assert text.job.libraries[0].key != seeing.job.libraries[0].key
    with pytest.raises(ConversationError, match="takes no images"):
        source_model(
            write_manifest(tmp_path, seeing_task(source, vision=None))
        ).prompter.chat_prompt(showing(as_url(WIDE)))


@pytest.mark.parametrize("fault", ["tower", "pixels"])
def test_a_planted_fault_stops_the_build(tmp_path, folder_store, monkeypatch, fault):
    source = write_seeing(tmp_path / "model", "idefics3")
    if fault == "tower":
        monkeypatch.setattr(
            "modelkiln.weights.tower.np.pad", lambda a, *more, pad=np.pad: pad(a[::-1], *more)
        )
    else:
        monkeypatch.setattr("modelkiln.source.image_processor._LANCZOS", 0)
    with measuring():
        (outcome,) = deliver(write_manifest(tmp_path, seeing_task(source)), folder_store).outcomes
    assert {"tower": "image tower is", "pixels": "have other pixels"}[fault] in outcome.detail


def test_a_tower_follows_calibration_into_its_basis(tmp_path, folder_store, monkeypatch):
    """The table is tied, so that it is stretched as well as rotated."""
    source = write_seeing(tmp_path / "model", "idefics3")
    edit_json(source / "config.json", tie_word_embeddings=True)
    edit_tensors(source, lambda tensors: tensors.pop("lm_head.weight"))
    monkeypatch.setenv("KILN_CALIBRATION", "light")
    with measuring(), short_answers():  # whether a random model's longer ones loop is chance
        (outcome,) = deliver(
            write_manifest(tmp_path, seeing_task(source, quantization="q4f16_1")), folder_store
        ).outcomes
    assert outcome.result == "built", outcome.detail
    entry = read_index(folder_store).models[outcome.name]
    assert (entry.weights.calibrated, entry.checks.image_kl < 0.02) == (True, True)
    # The build held the tower to this change of basis, which must be that of the table.
    folder = Path(folder_store.address, entry.prefix)
    table = source_model(tmp_path / "models.json").design.transformer.params()[0]
    stored = read_rows(read_shards(folder), table, QUANTIZATIONS["q4f16_1"], 0, 512)
    rows = load_file(source / "model.safetensors")["model.text_model.embed_tokens.weight"]
    assert relative_error(ChangeOfBasis.load(folder).embeddings(rows, tied=True), stored) < 0.12
    assert relative_error(rows, stored) > 1


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        (lambda f: (f / "preprocessor_config.json").unlink(), {}, "lacks preprocessor_config.json"),
        (
            lambda f: edit_json(f / "preprocessor_config.json", do_pan_and_scan=True),
            {},
            "do_pan_and_scan",
        ),
        (
            lambda f: edit_json(f / "preprocessor_config.json", size={"height": 32}),
            {},
            "tiles of 32 pixels",
        ),
        (
            lambda f: edit_tensors(f, lambda t: t.pop("vision_tower.post_layernorm.bias")),
            {},
            "bias is missing",
        ),
        (None, {"conv_template": "chatml", "force_conv_template": True}, "no place for images"),
        (None, {"overrides": {"q0f16": {"prefill_chunk_size": 32}}}, "Raise prefill_chunk_size"),
        (None, {"overrides": {"q0f16": {"context_window_size": 100}}}, "leaves no room"),
        (None, {"gen_config_only": True}, "a vision model, which cannot have gen_config_only"),
    ],
)
def test_the_plan_refuses_a_tower_that_could_not_be_served(
    tmp_path, folder_store, change, keys, cause
):
    source = write_seeing(tmp_path / "model", "gemma3")
    if change:
        change(source)
    assert cause in refusal(write_manifest(tmp_path, seeing_task(source, **keys)), folder_store)
