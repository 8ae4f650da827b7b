import random

import numpy as np
import pytest

from modelkiln.runtime.answer import Answer
from modelkiln.runtime.engine import Engine, Request
from modelkiln.runtime.model import Model
from modelkiln.runtime.prompter import load_tokenizer
from modelkiln.runtime.sampling import Sampler, Sampling
from modelkiln.runtime.vm import builtin
from support import THREADS
from support.models import write_tokenizer
from support.shapes import prepare


class Recorder(Sampler):
    def __init__(self, seed):
        super().__init__(Sampling(temperature=1, seed=seed))
        self.logits = []

    def pick(self, logits):
        self.logits.append(logits.tobytes())
        return super().pick(logits)


@pytest.mark.parametrize("capacity", [2048, 300], ids=["roomy", "outgrown"])
def test_requests_that_come_and_go_together_get_the_very_logits_that_they_get_alone(
    tmp_path, capacity, monkeypatch
):
    prepare(tmp_path, "llama3-q4f16_1")
    write_tokenizer(tmp_path, size=500)
    tokenizer = load_tokenizer((tmp_path / "tokenizer.json").read_text())
    model = Model(tmp_path, tmp_path / "cpu.so", threads=THREADS, capacity=capacity, sequences=5)
    engine, draw = Engine(model, []), random.Random(0)
    prompts = [draw.choices(range(500), k=n) for n in (3, 40, 1, 17, 129, 200, 128, 16, 2)]

    def requests():
        return [Request(p, 50, Recorder(n), Answer(tokenizer, [])) for n, p in enumerate(prompts)]

    alone, together = requests(), requests()
    for request in alone:
        list(engine.alone(request))

    calls, step = [], model.step
    monkeypatch.setattr(model, "step", lambda *a: calls.append(a) or step(*a))
    waiting, leaver = list(together), together[3]
    while waiting or engine.requests:
        for _ in range(min(draw.choice([0, 3]), len(waiting))):
            engine.add(waiting.pop(0))
        leaver.dropped = len(leaver.made) >= 10
        engine.step()

    del alone[3].sampler.logits[10:]
    assert [r.sampler.logits for r in together] == [r.sampler.logits for r in alone]
    assert {len(logits) for logits in leaver.sampler.logits} == {500 * 4}, "padding is left out"
    assert builtin("attention_kv_cache_empty")(model.cache)
    assert {name for name, batch in calls if len(batch) > 1} == {"batch_prefill", "batch_decode"}
    fed = sum(len(tokens) for _, batch in calls for tokens in batch.values())
    assert (fed > sum(request.length for request in together)) == (capacity == 300), "replays"


def shares(logits, draws=4000, **how):
    sampler = Sampler(Sampling(seed=0, **how))
    picks = [sampler.pick(np.float32(logits)) for _ in range(draws)]
    return np.bincount(picks, minlength=len(logits)) / draws


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"temperature": 1, "top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.95}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(how, expected):
    np.testing.assert_allclose(shares(np.log([1, 4, 2, 3]), **how), expected, rtol=0.15)


@pytest.mark.parametrize(
    ("how", "expected"),
    [({"presence_penalty": 1}, [0, 1, 0, 0, 0]), ({"frequency_penalty": 1}, [0, 1, 0, 2, 1])],
)
def test_a_penalty_is_for_having_come_or_for_each_time(how, expected):
    sampler = Sampler(Sampling(**how))
    assert [sampler.pick(np.float32([2, 1.5, 0.7])) for _ in range(5)] == expected
