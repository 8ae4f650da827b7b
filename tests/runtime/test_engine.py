import random

import numpy as np
import pytest

from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.chat.detokenizer import Detokenizer
from modelkiln.runtime.chat.prompter import load_tokenizer
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.request import Request
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.engine.vm import builtin
from support import THREADS
from support.engines import TURN_END, Recorder, finish, spy_on_steps, turn
from support.models import write_tokenizer
from support.shapes import prepare


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    prepare(folder := tmp_path_factory.mktemp("engine"), "llama3-q4f16_1")
    write_tokenizer(folder, size=500)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer((folder / "tokenizer.json").read_text())


def plain(model):
    return Engine(model, [], prefix_caching=False, speculation=False)


@pytest.mark.parametrize("capacity", [2048, 300], ids=["roomy", "outgrown"])
def test_requests_that_come_and_go_together_get_the_very_logits_that_they_get_alone(
    folder, tokenizer, capacity, monkeypatch
):
    model = Model(folder, folder / "cpu.so", threads=THREADS, capacity=capacity, sequences=5)
    engine, draw = plain(model), random.Random(0)
    prompts = [draw.choices(range(500), k=n) for n in (3, 40, 1, 17, 129, 200, 128, 16, 2)]

    def requests():
        return [
            Request(p, 50, Recorder(n), Detokenizer(tokenizer, [])) for n, p in enumerate(prompts)
        ]

    alone, together = requests(), requests()
    for request in alone:
        list(engine.generate(request))

    calls = spy_on_steps(model, monkeypatch)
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
    engine, calls = plain(model), spy_on_steps(model, monkeypatch)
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


def asked(prompt, tokenizer, tokens=6, **more):
    sampler = Recorder(len(prompt), Sampling(suppress_tokens=[TURN_END]))
    return Request(prompt, tokens, sampler, Detokenizer(tokenizer, []), **more)


def caching(folder, capacity=2048, sequences=5, chunk=None, **options):
    model = Model(
        folder, folder / "cpu.so", threads=THREADS, capacity=capacity, sequences=sequences
    )
    model.chunk = chunk or model.chunk
    return Engine(model, [TURN_END], speculation=False, **options)


@pytest.mark.parametrize(("capacity", "chunk"), [(2048, 48), (260, 48), (260, 7), (260, 16)])
def test_the_prefix_cache_changes_no_bit_however_chats_branch_leave_and_crowd_it(
    folder, tokenizer, capacity, chunk
):
    draw, prompts = random.Random(capacity + chunk), [[]]
    while len(prompts) < 40:
        prompt = draw.choice(prompts) + turn(draw, draw.choice([1, 2, 9, 16, 32, 33, 48, 70]))
        prompts += [prompt] * draw.choice([1, 1, 2]) if len(prompt) < 240 else []
    cold = caching(folder, capacity, chunk=chunk, prefix_caching=False)
    alone = [finish(cold, asked(prompt, tokenizer))[0] for prompt in prompts[1:]]

    engine, together = caching(folder, capacity, chunk=chunk), []
    while len(together) < len(alone) or engine.requests:
        if len(together) < len(alone) and draw.random() < 0.3:
            together.append(asked(alone[len(together)].prompt, tokenizer))
            engine.add(together[-1])
        if engine.requests and draw.random() < 0.02:
            draw.choice(engine.requests).aborted = True
        engine.step()

    for got, wanted in zip(together, alone, strict=True):
        count = len(got.generated) if got.aborted else 6
        assert got.sampler.logits == wanted.sampler.logits[:count]
    assert sum(request.cached_tokens > 0 for request in together) > 5
    assert not any(request.cached_tokens for request in alone)


def test_forty_answers_to_one_prompt_are_each_what_it_gets_alone(folder, tokenizer):
    draw = random.Random(0)
    prompt = turn(draw, 64) + turn(draw, 3)
    engine = caching(folder, 4096, 40)
    (alone,) = finish(engine, asked(prompt, tokenizer, 12))
    for request in finish(engine, *(asked(prompt, tokenizer, 12) for _ in range(40))):
        assert (request.cached_tokens, request.sampler.logits) == (64, alone.sampler.logits)


def test_a_turn_prefills_only_what_follows_the_last_question_or_a_shared_system_message(
    folder, tokenizer, monkeypatch
):
    engine, draw = caching(folder), random.Random(0)
    calls, opening = spy_on_steps(engine.model, monkeypatch), [8, 9, 10]
    system, question, answer, another = (turn(draw, n) for n in (50, 40, 35, 41))

    def cached_and_prefilled(*turns):
        calls.clear()
        (request,) = finish(engine, asked([t for part in turns for t in part], tokenizer, 1))
        return request.cached_tokens, sum(len(batch[request.id]) for _, batch in calls)

    assert cached_and_prefilled(system, question, opening) == (0, 93)
    assert cached_and_prefilled(system, another, opening) == (50, 44)
    assert cached_and_prefilled(system, question, opening, answer, another, opening) == (90, 82)
    assert cached_and_prefilled(system, another, opening) == (91, 3)
    assert cached_and_prefilled(question, system, opening) == (0, 93)


def test_the_prefix_cache_gives_way_to_a_running_request_least_recently_used_first(
    folder, tokenizer, monkeypatch
):
    engine, draw = caching(folder, 256, 1), random.Random(0)
    old, used, new = ([*turn(draw, 96), 8] for _ in range(3))
    finish(engine, *(asked(prompt, tokenizer) for prompt in (used, old, used)))
    calls = spy_on_steps(engine.model, monkeypatch)
    (large,) = finish(engine, asked(new, tokenizer, 60))
    assert sum(len(batch[large.id]) for _, batch in calls) == large.length - 1, "no replay"
    again = finish(engine, asked(used, tokenizer), asked(old, tokenizer))
    assert [request.cached_tokens for request in again] == [96, 0]


@pytest.mark.parametrize("capacity", [2048, 200], ids=["roomy", "outgrown"])
def test_a_prompts_log_probabilities_are_those_of_feeding_it_a_token_at_a_time(
    folder, tokenizer, capacity
):
    engine, draw = caching(folder, capacity), random.Random(0)
    prompts = [turn(draw, 65), turn(draw, 40) + turn(draw, 90), [9]]
    finish(engine, *(asked(prompt, tokenizer) for prompt in prompts))
    requests = [asked(prompt, tokenizer, 20, logprobs=2, prompt_logprobs=[]) for prompt in prompts]
    model = caching(folder).model
    for request in finish(engine, *requests):
        assert [score.token for score in request.prompt_logprobs] == request.prompt[1:]
        for token, score in zip(request.prompt, request.prompt_logprobs, strict=False):
            logits = model.decode(token, request.id)[:500].astype(np.float64)
            wanted = logits - np.log(np.exp(logits).sum())
            assert score.logprob == pytest.approx(wanted[score.token], abs=0.05)
            assert list(score.top.values()) == pytest.approx(np.sort(wanted)[:-3:-1], abs=0.05)
