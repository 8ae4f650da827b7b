"""The engine with layers that keep a window or a state: its shortcuts change no bit."""

import random
import shutil

import numpy as np
import pytest

from modelkiln.errors import KilnError
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.chat.detokenizer import Detokenizer
from modelkiln.runtime.chat.prompter import load_tokenizer
from modelkiln.runtime.engine import speculation
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.request import Request
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.engine.vm import to_numpy
from modelkiln.runtime.shards import weight_files
from modelkiln.targets import DRAFT
from support import THREADS
from support.engines import TURN_END, Recorder, finish, turn
from support.models import write_tokenizer
from support.shapes import prepare


@pytest.fixture(scope="module", params=["qwen3_5_text", "lfm3", "gemma4_text", "mistral"])
def folder(tmp_path_factory, request):
    """A model that is its own draft model."""
    prepare(folder := tmp_path_factory.mktemp("states"), f"{request.param}-q0f16")
    for path in [*weight_files(folder), folder / "cpu.so"]:
        shutil.copyfile(path, folder / f"{DRAFT}{path.name}")
    write_tokenizer(folder, size=500)
    return folder


def load(folder, **options):
    """Its pools hold NaN, so that reading what was never written shows."""
    model = Model(folder, folder / "cpu.so", threads=THREADS, **options)
    for tensor in (tensor for pool in model._layer_cache._pools for tensor in pool.tensors):
        values = to_numpy(tensor)
        values.view(np.uint8).fill(255)
        model.vm.tensor(values, str(values.dtype), tensor)
    return model


def asking(folder):
    tokenizer = load_tokenizer((folder / "tokenizer.json").read_text())

    def request(prompt, tokens=4, temperature=0):
        params = Sampling(suppress_tokens=[TURN_END], temperature=temperature)
        return Request(prompt, tokens, Recorder(0, params), Detokenizer(tokenizer, []))

    return request


@pytest.mark.parametrize("capacity", [2048, 330], ids=["roomy", "outgrown"])
def test_chats_that_share_prefixes_and_verify_drafts_get_the_logits_that_they_get_alone(
    folder, capacity, monkeypatch
):
    for cost in ("per_token", "per_draft_step"):
        monkeypatch.setattr(speculation._Costs, cost, lambda _: 0.05)
    draw, request = random.Random(0), asking(folder)
    prompts = [turn(draw, 40), turn(draw, 75)]
    while len(prompts) < 16:
        prompts.append(
            draw.choice([p for p in prompts if len(p) < 140]) + turn(draw, draw.randint(32, 70))
        )
    # Above 0, the temperature has some of the draft model's tokens rejected.
    asked = [([*prompt, 9, 10], 30, 0.15 * (n % 3)) for n, prompt in enumerate(prompts)]
    model = load(folder, capacity=capacity, sequences=3, draft=True)
    plain = Engine(model, [TURN_END], prefix_caching=False, speculation=False)
    alone = [finish(plain, request(*own))[0] for own in asked]

    engine, together = Engine(model, [TURN_END]), [request(*own) for own in asked]
    waiting = list(together)
    while waiting or engine.requests:
        if waiting and draw.random() < 0.15:
            engine.add(waiting.pop(0))
        engine.step()

    assert [r.sampler.logits for r in together] == [r.sampler.logits for r in alone]
    assert all(np.isfinite(np.frombuffer(b"".join(r.sampler.logits), "f")).all() for r in alone)
    drafted, accepted, cached = (
        sum(getattr(r, f"{name}_tokens") for r in together)
        for name in ("drafted", "accepted", "cached")
    )
    assert 50 < accepted < drafted - 20
    assert cached > 100


def test_a_chats_next_turn_and_another_chat_with_its_system_prompt_begin_from_checkpoints(folder):
    draw, request = random.Random(1), asking(folder)
    system, first, second, other = (turn(draw, n) for n in (60, 70, 45, 33))
    engine = Engine(load(folder, capacity=1024), [TURN_END])
    prompts = [system + first, system + first + second, system + other]
    cached = [finish(engine, request([*prompt, 9]))[0].cached_tokens for prompt in prompts]
    assert cached[:2] == [0, 130]
    assert cached[2] == 60


def test_a_long_sequence_holds_no_more_than_its_window(folder):
    model = load(folder, capacity=256)
    cache = model._layer_cache
    before = [len(pool.free) for pool in cache._pools]
    model.prefill(range(3, 250))
    taken = [count - len(pool.free) for count, pool in zip(before, cache._pools, strict=True)]
    assert 1 <= min(taken) <= max(taken) <= 5, "a window of 50, and 8 more, of 247 tokens"
    with pytest.raises(KilnError, match="cannot go back by 100 tokens"):
        model.pop_tokens(0, 100)
    model.remove_sequence()
    assert [len(pool.free) for pool in cache._pools] == before
