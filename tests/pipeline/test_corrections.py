"""What an upgrade does with versions that were made under earlier rules for reading a source."""

from dataclasses import replace

import numpy as np
import pytest

from modelkiln.pipeline.model import SourceModel
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.source import tokenizer_formats
from modelkiln.store.index import read_index
from modelkiln.weights import unexpected_keys
from support import task, write_manifest
from support.delivery import deliver, plan
from support.models import edit_json, edit_tensors, write_model

EMBEDDING = "model.embed_tokens.weight"
TRUNCATION = {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
SOURCES = {
    "clean": lambda f: None,
    "truncating": lambda f: edit_json(f / "tokenizer.json", truncation=TRUNCATION),
    "extra": lambda f: edit_tensors(f, lambda t: t.update({"model.q_norm.weight": np.ones(4)})),
    "own-head": lambda f: edit_tensors(f, lambda t: t.update({"lm_head.weight": -t[EMBEDDING]})),
    "same-head": lambda f: edit_tensors(f, lambda t: t.update({"lm_head.weight": t[EMBEDDING]})),
}


@pytest.mark.parametrize("place", ["folder", "hub"])
def test_only_the_models_that_a_correction_touches_are_built_again(
    hub, tmp_path, folder_store, place
):
    tasks = []
    for name, change in SOURCES.items():
        change(source := write_model(tmp_path / name))
        hub.push(f"org/{name}", source)
        tasks.append(task(source if place == "folder" else f"HF://org/{name}", name))
    path = write_manifest(tmp_path, *tasks)
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr("modelkiln.source.REVISION", 1)
        earlier.setattr(tokenizer_formats, "for_engines", lambda tokenizer: tokenizer)
        earlier.setattr(unexpected_keys, "account", lambda *_, **__: True)
        assert not deliver(path, folder_store).failures

    outcomes = dict(zip(SOURCES, deliver(path, folder_store).outcomes, strict=True))
    assert {name: outcome.result for name, outcome in outcomes.items()} == {
        "clean": "reused",
        "truncating": "built",
        "extra": "failed",
        "own-head": "failed",
        # Only fetching the weights shows that the two tensors are alike.
        "same-head": "reused" if place == "folder" else "built",
    }
    assert outcomes["truncating"].detail.startswith(
        "the reading of its source was corrected: reuse"
    )
    assert "tie_word_embeddings" in outcomes["own-head"].detail
    assert not any(step.name == "convert" for o in outcomes.values() for step in o.steps)
    again = dict(zip(SOURCES, plan(path, folder_store).decisions, strict=True))
    assert [again[name].why for name in ("clean", "truncating", "same-head")] == ["up to date"] * 3


def test_an_upgrade_gives_a_served_model_its_template_and_makes_no_weights_or_library(
    tmp_path, folder_store
):
    chat, bare = write_model(tmp_path / "chat"), write_model(tmp_path / "bare")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
    edit_json(chat / "chat_template.json", chat_template=template)
    edit_json(chat / "tokenizer_config.json", chat_template=template)
    tasks = (task(source, source.name, conv_template=None) for source in (chat, bare))
    path, write = write_manifest(tmp_path, *tasks), SourceModel.write_config

    def without_template(model, folder):
        prompt = replace(model.prompt, chat_template=None)
        return write(replace(model, prompt=prompt), folder)

    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr("modelkiln.source.REVISION", 2)
        earlier.setattr(SourceModel, "write_config", without_template)
        assert not deliver(path, folder_store).failures
    before = read_index(folder_store).models

    upgraded, spared = deliver(path, folder_store).outcomes
    assert (upgraded.result, spared.result) == ("built", "reused")
    assert upgraded.detail.startswith("the reading of its source was corrected: reuse weights, ")
    assert "make" not in upgraded.detail
    old, new = before[upgraded.name], read_index(folder_store).models[upgraded.name]
    changed = {(f.path, f.sha256) for f in new.files} - {(f.path, f.sha256) for f in old.files}
    described = {"chat_template.jinja", "mlc-chat-config.json", "kiln-build.json"}
    assert dict(changed).keys() == described
    assert Dialogue(folder_store.root / new.prefix).chat_template.source == template
    assert [decision.why for decision in plan(path, folder_store).decisions] == ["up to date"] * 2
