"""Drafts change how many steps an answer takes, and nothing of the answer."""

import itertools
import os
import random
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from modelkiln.errors import CheckError
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.chat.detokenizer import Detokenizer
from modelkiln.runtime.chat.prompter import load_tokenizer
from modelkiln.runtime.engine import speculation
from modelkiln.runtime.engine.checks import require_shortcuts_agree
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.request import Request
from modelkiln.runtime.engine.sampling import Sampler
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.engine.vm import builtin
from modelkiln.runtime.shards import weight_files
from modelkiln.targets import DRAFT, Target
from support import CUDA, THREADS, cuda_emulator
from support.engines import TURN_END, Recorder, finish, spy_on_steps, turn
from support.libraries import shared_library
from support.models import write_tokenizer
from support.schemas import TEXT, record, response_format
from support.serving import ask, metrics, pulled_once, serving, text_of
from support.shapes import prepare

pytestmark = pytest.mark.xdist_group("speculation")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that is its own draft model, so that greedy drafts are right."""
    design = prepare(folder := tmp_path_factory.mktemp("speculation"), "llama3-q4f16_1")
    shared_library(design, Target.parse(CUDA), folder / "cuda.so")
    for path in [*weight_files(folder), *folder.glob("*.so")]:
        shutil.copyfile(path, folder / f"{DRAFT}{path.name}")
    write_tokenizer(folder, size=500)
    return folder


@pytest.fixture(scope="module")
def asked(folder):
    tokenizer = load_tokenizer((folder / "tokenizer.json").read_text())

    def request(prompt, tokens=40, seed=0, **params):
        params = Sampling(**{"suppress_tokens": [TURN_END], "temperature": 0} | params)
        return Request(prompt, tokens, Recorder(seed, params), Detokenizer(tokenizer, []))

    return request


@pytest.fixture
def cheap(monkeypatch):
    """Speculating costs next to nothing, whatever the clock says."""
    for cost in ("per_token", "per_draft_step"):
        monkeypatch.setattr(speculation._Costs, cost, lambda _: 0.05)


def load(folder, capacity=2048, sequences=5, **options):
    sizes = {"capacity": capacity, "sequences": sequences}
    return Model(folder, folder / "cpu.so", threads=THREADS, **sizes, **options)


def guess_with(monkeypatch, guess):
    """In place of n-grams, guesses are `guess(the tokens so far)`, and all are offered."""

    def guesses(guesser):
        tokens = guess(list(map(ord, guesser.text)))
        return [speculation._Guess(token, ("ngram", 5)) for token in tokens]

    monkeypatch.setattr(speculation._Guesser, "_from_ngram", guesses)
    monkeypatch.setattr(speculation._Guesser, "rate", lambda *_: 0.9)


@pytest.mark.parametrize("draft", [False, True], ids=["guessed", "by a model"])
@pytest.mark.parametrize("capacity", [2048, 260], ids=["roomy", "outgrown"])
def test_drafts_change_no_bit_of_greedy_or_seeded_answers_in_batches_and_after_cached_prefixes(
    folder, asked, monkeypatch, cheap, capacity, draft
):
    draw, prompts = random.Random(capacity), [[]]
    while len(prompts) < 25:
        prompt = draw.choice(prompts) + turn(draw, draw.choice([1, 9, 15, 16, 32, 33, 48]))
        prompts += [prompt] * draw.choice([1, 2]) if len(prompt) < 230 else []

    def requests():
        settings = [{}, {"temperature": 0.3, "top_p": 0.9}, {"frequency_penalty": 0.5}]
        return [asked(p, 5 + 2 * n, n, **settings[n % 3]) for n, p in enumerate(prompts[1:])]

    plain = Engine(load(folder, capacity), [TURN_END], prefix_caching=False, speculation=False)
    alone = [finish(plain, request)[0] for request in requests()]

    def mostly_right(tokens):
        whole = (request.prompt + request.generated for request in alone)
        right = next(own for own in whole if own[: len(tokens)] == tokens)[len(tokens) :][:7]
        return [token if draw.random() < 0.8 else 9 for token in right]

    if not draft:
        guess_with(monkeypatch, mostly_right)
    engine = Engine(load(folder, capacity, draft=draft), [TURN_END])
    calls, together = spy_on_steps(engine.model, monkeypatch), requests()
    waiting = list(together)
    while waiting or engine.requests:
        if waiting and draw.random() < 0.4:
            engine.add(waiting.pop(0))
        engine.step()

    assert [r.sampler.logits for r in together] == [r.sampler.logits for r in alone]
    assert [r.generated for r in together] == [r.generated for r in alone]
    drafted, accepted = (
        sum(getattr(r, f"{n}_tokens") for r in together) for n in ("drafted", "accepted")
    )
    assert drafted > accepted > 100
    assert any(name == "verify" and len(batch) > 1 for name, batch in calls)
    assert any(request.cached_tokens for request in together)
    assert not any(request.drafted_tokens for request in alone)


def test_sampled_tokens_have_the_models_distribution(folder, asked, cheap):
    """Of three tokens, so that n-grams have a guess at every step, which is often right."""
    model, three, count = load(folder), [11, 12, 13], 600
    prompt = random.Random(0).choices(three, k=20)
    expected = Counter()
    for path in itertools.product(three, repeat=4):
        chance = 1.0
        for length, token in enumerate(path):
            weights = np.exp(model.logits_after(prompt + list(path[:length]))[three].astype(float))
            chance *= weights[three.index(token)] / weights.sum()
        expected[path[2:]] += count * chance

    engine = Engine(model, [])
    how = {"temperature": 1, "suppress_tokens": sorted(set(range(500)) - set(three))}
    answers = [finish(engine, asked(prompt, 4, seed, **how))[0] for seed in range(count)]
    found = Counter(tuple(answer.generated[2:]) for answer in answers)
    chi_square = sum((found[pair] - wanted) ** 2 / wanted for pair, wanted in expected.items())
    assert chi_square < 26.1, "which has a chance of 0.001, with 8 degrees of freedom"
    assert sum(answer.drafted_tokens for answer in answers) == count
    assert 0.15 * count < sum(answer.accepted_tokens for answer in answers) < 0.85 * count


def test_an_answer_that_repeats_its_prompt_takes_few_steps_and_ends_where_it_would(
    folder, asked, monkeypatch, cheap
):
    text = random.Random(0).sample(range(8, 500), 60)
    copying = [[[first, second], 1000.0] for first, second in itertools.pairwise([*text, TURN_END])]
    engine = Engine(load(folder), [TURN_END])
    calls, how = spy_on_steps(engine.model, monkeypatch), {"sequence_bias": copying}
    prompt = [*text, TURN_END, 9, 9, 9, text[0]]

    def answer(tokens):
        request = asked(prompt, tokens)
        request.sampler = Sampler(Sampling(temperature=0, **how), prompt, [TURN_END])
        return [output.finish_reason for output in engine.generate(request)], request.generated

    assert answer(100) == ([None] * 59 + ["stop"], [*text[1:], TURN_END])
    assert len(calls) < 15
    assert answer(21) == ([None] * 20 + ["length"], text[1:22])


def test_guesses_that_keep_failing_are_no_longer_offered(folder, asked, monkeypatch):
    wrong = [speculation._Guess(TURN_END, ("ngram", 5))] * 7
    monkeypatch.setattr(speculation._Guesser, "_from_ngram", lambda _: wrong)
    monkeypatch.setattr(speculation._Costs, "per_token", lambda _: 0.3)
    engine = Engine(load(folder), [])
    calls = spy_on_steps(engine.model, monkeypatch)
    finish(engine, asked([9] * 20, 100))
    assert [name for name, _ in calls[2:6]] == ["verify"] * 4
    assert {name for name, _ in calls[25:]} == {"decode"}


@pytest.mark.parametrize(("seconds_of_eight", "offered"), [(1.2, 7), (5.5, 3), (99, 2)])
def test_drafts_are_shorter_on_a_machine_where_verifying_is_dear(
    folder, asked, seconds_of_eight, offered
):
    speculator = speculation.Speculator(load(folder))
    request = asked([*range(10, 40), *range(10, 30)])
    request.generated, request.computed = [30, 31], 51
    for slowness in (1, 1, 1, 1, 2, 2, 2, 3):
        speculator.record(1, 0, slowness)
        speculator.record(1, 7, slowness * seconds_of_eight)
    assert speculator.drafts([request], [request]) == {request: [*range(32, 32 + offered)]}


def test_a_draft_model_that_once_seemed_slow_is_tried_again_for_later_answers(folder, asked):
    speculator, asks = speculation.Speculator(model := load(folder, draft=True)), []
    model.propose = lambda *_: asks.append(True) or {}
    speculator.record(1, 0, 1.0)
    for _ in range(50):
        speculator._costs(1).record_draft_step(5.0)
    for _ in range(30):
        request = asked([*range(10, 40)])
        request.generated, request.computed = [50, 51], 31
        speculator.drafts([request], [request])
    assert 0 < len(asks) < 15


def test_a_draft_model_reads_a_chat_once_and_no_long_prompt_for_a_short_answer(
    folder, asked, monkeypatch, cheap
):
    engine, draw = Engine(load(folder, 256, 1, draft=True), [TURN_END]), random.Random(0)
    small, read = engine.model._draft._model, []
    forward = small.forward
    monkeypatch.setattr(small, "forward", lambda *a: read.extend(*a[1].values()) or forward(*a))
    (first,) = finish(engine, asked(turn(draw, 100), 30))
    assert first.accepted_tokens == first.drafted_tokens > 10
    read.clear()
    finish(engine, asked(first.prompt + first.generated + turn(draw, 10), 10))
    assert 10 < len(read) < 70, "of more than 140"
    read.clear()
    finish(engine, asked(turn(draw, 200), 6))
    assert not read
    finish(engine, asked(turn(draw, 200), 30))
    assert len(read) > 200
    assert builtin("attention_kv_cache_get_total_sequence_length")(small.cache) < 256


def test_a_library_whose_queries_see_later_keys_fails_its_check(folder, monkeypatch):
    model = load(folder)
    require_shortcuts_agree(model, [5, 6, 7, 8])
    step = model.step

    def reversed_if_verifying(function, *more):
        return step(function, *more)[:: -1 if function == "verify" else 1]

    monkeypatch.setattr(model, "step", reversed_if_verifying)
    with pytest.raises(CheckError, match="verified draft"):
        require_shortcuts_agree(model, [5, 6, 7, 8])


def test_a_server_drafts_what_a_schema_forces_and_answers_the_same_without(tmp_path):
    schema = response_format(record(a_rather_long_name=TEXT | {"maxLength": 3}, and_another=TEXT))
    pulled, said, accepted = pulled_once(tmp_path), [], []
    for options in ([], ["--no-speculation"]):
        with serving(pulled, *options) as client:
            how = {"response_format": schema, "max_tokens": 60, "temperature": 1, "seed": 3}
            said.append(text_of(ask(client, "Fill the form in, please.", **how)))
            accepted.append(metrics(client)["vllm:spec_decode_num_accepted_tokens_total"])
    assert said[0] == said[1]
    assert "a_rather_long_name" in said[0]
    assert (accepted[0] > 0, accepted[1]) == (True, 0)


ON_A_GPU = """
import pathlib, sys
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.chat.detokenizer import Detokenizer
from modelkiln.runtime.chat.prompter import load_tokenizer
from modelkiln.runtime.engine import speculation
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.request import Request
from modelkiln.runtime.engine.sampling import Sampler
from modelkiln.runtime.engine.scheduler import Engine

folder, speculation._DEAREST = pathlib.Path(sys.argv[1]), speculation._CHEAPEST
tokenizer = load_tokenizer((folder / "tokenizer.json").read_text())
model = Model(folder, folder / "cuda.so", threads=1, gpu=True, sequences=2, draft=True)
copied, logits, steps, forward = [], model.logits, [], model.forward
model.logits = lambda *a: copied.append(a) or logits(*a)
model.forward = lambda *a: steps.append(list(map(len, a[1].values()))) or forward(*a)

def answers(speculation, tokens=9, **more):
    engine = Engine(model, [7], prefix_caching=False, speculation=speculation)
    hows = [Sampling(temperature=0), Sampling(temperature=0.2, top_k=5, repetition_penalty=1.1)]
    prompt = [*range(20, 52), 7, 8, 9]
    requests = [
        Request(prompt, tokens, Sampler(how, prompt, seed=1), Detokenizer(tokenizer, []), **more)
        for how in hows
    ]
    list(map(engine.add, requests))
    while engine.requests:
        engine.step()
    return [r.generated for r in requests], sum(r.accepted_tokens for r in requests)

(plain, _), (drafted, accepted) = answers(False), answers(True)
assert plain == drafted and accepted > 2, (plain, drafted, accepted)
assert steps[0] == [35, 35], "a prefill goes past the end of a turn"
assert not copied
assert answers(True, 2, logprobs=1)[0][0] == plain[0][:2] and len(copied) == 4
"""


def test_on_a_gpu_drafts_change_no_token_and_logits_stay_there_unless_asked_for(folder, tmp_path):
    driver = cuda_emulator.build_driver(tmp_path / "driver", 126)
    subprocess.run([sys.executable, "-c", ON_A_GPU, folder], env=os.environ | driver, check=True)
