import random

import pytest

from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.chat.detokenizer import Detokenizer
from modelkiln.runtime.chat.prompter import load_tokenizer
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.sampling import Sampler
from modelkiln.runtime.engine.scheduler import Engine, Request
from modelkiln.runtime.engine.vm import builtin
from support import THREADS
from support.models import write_tokenizer
from support.shapes import prepare


class Recorder(Sampler):
    def __init__(self, seed):
        super().__init__(Sampling(), seed=seed)
        self.logits = []

    def sample(self, logits):
        self.logits.append(logits.tobytes())
        return super().sample(logits)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    prepare(folder := tmp_path_factory.mktemp("engine"), "llama3-q4f16_1")
    write_tokenizer(folder, size=500)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer((folder / "tokenizer.json").read_text())


@pytest.mark.parametrize("capacity", [2048, 300], ids=["roomy", "outgrown"])
def test_requests_that_come_and_go_together_get_the_very_logits_that_they_get_alone(
    folder, tokenizer, capacity, monkeypatch
):
    model = Model(folder, folder / "cpu.so", threads=THREADS, capacity=capacity, sequences=5)
    engine, draw = Engine(model, []), random.Random(0)
    prompts = [draw.choices(range(500), k=n) for n in (3, 40, 1, 17, 129, 200, 128, 16, 2)]

    def requests():
        return [
            Request(p, 50, Recorder(n), Detokenizer(tokenizer, [])) for n, p in enumerate(prompts)
        ]

    alone, together = requests(), requests()
    for request in alone:
        list(engine.generate(request))

    calls, step = [], model.step
    monkeypatch.setattr(model, "step", lambda *a: calls.append(a) or step(*a))
    waiting, leaver = list(together), together[3]
    while waiting or engine.requests:
        for _ in range(min(draw.choice([0, 3]), len(waiting))):
            engine.add(waiting.pop(0))
        leaver.aborted = len(leaver.generated) >= 10
        engine.step()

    del alone[3].sampler.logits[10:]
    assert [r.sampler.logits for r in together] == [r.sampler.logits for r in alone]
    assert {len(logits) for logits in leaver.sampler.logits} == {500 * 4}, "padding is left out"
    assert builtin("attention_kv_cache_empty")(model.cache)
    assert {name for name, batch in calls if len(batch) > 1} == {"batch_prefill", "batch_decode"}
    fed = sum(len(tokens) for _, batch in calls for tokens in batch.values())
    assert (fed > sum(request.length for request in together)) == (capacity == 300), "replays"


def answered(model, tokenizer, monkeypatch, *lengths):
    """Requests for 8 tokens, of which the last comes a step late. Each step's kind and requests."""
    engine, calls, step = Engine(model, []), [], model.step
    monkeypatch.setattr(model, "step", lambda *a: calls.append(a) or step(*a))
    requests = [Request([5] * n, 8, Recorder(0), Detokenizer(tokenizer, [])) for n in lengths]
    for request in requests[:-1]:
        engine.add(request)
    engine.step()
    engine.add(requests[-1])
    while engine.requests:
        engine.step()
    names = {request.id: n for n, request in enumerate(requests)}
    return [(kind, [names[number] for number in batch]) for kind, batch in calls]


@pytest.mark.parametrize("others", [[], [200]], ids=["alone", "behind one that does not fit"])
def test_a_short_request_is_answered_between_the_chunks_of_a_long_prompt(
    folder, tokenizer, monkeypatch, others
):
    model = Model(folder, folder / "cpu.so", threads=THREADS, capacity=300, sequences=3)
    model.chunk = 32
    steps = answered(model, tokenizer, monkeypatch, 200, *others, 20)
    short = len(others) + 1
    last = max(n for n, (_, batch) in enumerate(steps) if short in batch)
    assert steps[1] == ("batch_prefill", [short])
    chunks = [n for n, step in enumerate(steps) if step == ("batch_prefill", [0])]
    assert (sum(n < last for n in chunks), len(chunks)) == (3, 7)


def test_shorter_prompts_do_not_starve_a_long_one(folder, tokenizer, monkeypatch):
    model = Model(folder, folder / "cpu.so", threads=THREADS, capacity=2048, sequences=5)
    model.chunk = 32
    steps = answered(model, tokenizer, monkeypatch, 4 * model.chunk, *[model.chunk] * 4)
    prefilled = [batch for kind, batch in steps if kind == "batch_prefill"]
    assert prefilled == [[1], [0], [2], [0], [3], [0], [0], [4]]
