"""The newest families as transformers saves them, with their towers, from a manifest to a chat."""

import pytest

import modelkiln
from modelkiln.client.runtimes import NAMED, cannot_load
from modelkiln.store.index import read_index
from support import CPU, task, write_manifest
from support.checkpoints import WRAPPERS, saved_by_transformers
from support.delivery import deliver, measuring
from support.models import NEWEST
from support.reference import short_answers
from support.serving import serving


@pytest.mark.parametrize("family", NEWEST)
def test_each_is_delivered_as_its_text_model_and_chats(tmp_path, folder_store, family):
    source = saved_by_transformers(tmp_path / "source", family)
    limits = {"q4f16_1": {"context_window_size": 256, "prefill_chunk_size": 128}}
    wanted = task(source, quantization=["q4f16_1"], targets=CPU, overrides=limits, calibrate=False)
    with measuring(), short_answers():
        (outcome,) = deliver(write_manifest(tmp_path, wanted), folder_store).outcomes
    assert outcome.result == "built", outcome.detail
    entry = read_index(folder_store).models[outcome.name]
    assert entry.checks.quality.kl > 0
    assert any("text model alone" in line for line in entry.notes) == (family in WRAPPERS)
    (library,) = entry.libraries
    refusals = {name: cannot_load(NAMED[name], library) for name in ("kiln", "mlc")}
    assert refusals["kiln"] is None
    cause = {"ministral3": "None", "gemma4_text": "own engine"}.get(family, "a recurrent state")
    assert cause in str(refusals["mlc"])
    folder = modelkiln.pull(
        outcome.name, store=folder_store.address, output=tmp_path / "out"
    ).folder
    chat = [{"role": "system", "content": "word " * 30}, {"role": "user", "content": "Hello"}]
    asked = {"model": "", "messages": chat, "max_tokens": 6, "temperature": 0, "logprobs": True}
    with serving(folder) as client:
        first, again = (client.chat.completions.create(**asked) for _ in range(2))
    assert first.choices == again.choices
    assert again.usage.prompt_tokens_details.cached_tokens >= 128
