"""The server's routes in this process, where a test can hold up or damage a part of them."""

import asyncio
import json
import threading
import tracemalloc
from contextlib import asynccontextmanager

import numpy as np
import pytest
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

from modelkiln.errors import InputError
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.folder import check_folder, open_model
from modelkiln.runtime.serve import admission as admitting
from modelkiln.runtime.serve.access import Access, parse_origin
from modelkiln.runtime.serve.catalog import Offered
from modelkiln.runtime.serve.chat_completions import ChatCompletion
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.protocol import ServedModel
from modelkiln.runtime.serve.routes import Routes
from modelkiln.runtime.serve.worker import Worker
from support import THREADS
from support.serving import pulled_once, samples

pytestmark = pytest.mark.xdist_group("routes")
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "temperature": 0}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pulled_once(tmp_path_factory.mktemp("lorem"))


@asynccontextmanager
async def served(folder, queue, key=None, origins=()):
    """A client of a server with a batch of one, and that server's dialogue and admission."""
    dialogue, target = Dialogue(folder), check_folder(folder, None, None).target
    model = open_model(folder, target, threads=THREADS, capacity=256)
    offered, described = Offered("tiny", 1 + queue), ServedModel("tiny", "v1", dialogue, 256, 320)
    admission = offered.admission
    admission.worker = Worker(described, Engine(model, dialogue.stop_ids))
    routes = Routes([offered], Access(key, origins), timeout=300)
    offered.describe(described)
    admission.release()
    working = asyncio.create_task(admission.worker.run())
    async with Client(Server(routes.application(), handler_cancellation=True)) as client:
        yield client, dialogue, admission
    working.cancel()


async def scrape(client, **options):
    return samples(await (await client.get("/metrics", **options)).text())


def run(coroutine):
    asyncio.run(asyncio.wait_for(coroutine, 120))


def test_long_prompts_count_against_the_queue_go_one_at_a_time_and_let_a_short_one_pass(folder):
    gate, begun = threading.Event(), []

    async def scenario():
        async with served(folder, queue=3) as (client, dialogue, admission):
            tokenize = dialogue.bare_prompt
            dialogue.bare_prompt = lambda *a: begun.append(1) or (gate.wait(120) and tokenize(*a))

            def long_prompt():
                return asyncio.ensure_future(client.post(TEXT, json={"prompt": "x" * 100_000}))

            async def until_taken(count):
                while (await (await client.get("/health")).json())["requests"] != count:
                    await asyncio.sleep(0.01)

            held = [long_prompt() for _ in range(3)]
            await until_taken(3)
            assert (await client.post(CHAT, json=HI)).status == 200
            held.append(long_prompt())
            await until_taken(4)
            assert [(await long_prompt()).status for _ in range(20)] == [429] * 20
            assert len(begun) == 1
            gate.set()
            assert [(await reply).status for reply in held] == [400] * 4
            assert admission.in_flight == 0

    try:
        run(scenario())
    finally:
        gate.set()


def test_bodies_that_never_end_share_a_limit_of_memory(folder):
    async def endless():
        yield bytes(600_000)
        await asyncio.Event().wait()

    async def scenario():
        async with served(folder, queue=0) as (client, _, _):
            posts = [asyncio.ensure_future(client.post(TEXT, data=endless())) for _ in range(2)]
            assert (await next(asyncio.as_completed(posts))).status == 429
            assert (await client.post(CHAT, json=HI)).status == 200
            for post in posts:
                post.cancel()

    run(scenario())


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{}] * 330_000},
        {"messages": [{"role": "user", "content": [0] * 330_000}]},
        {"messages": [{"role": "assistant", "tool_calls": [0] * 330_000}]},
        HI | {"suppress_tokens": [-1] * 330_000},
    ],
    ids=["messages", "parts", "tool_calls", "tokens"],
)
def test_a_body_with_330000_faults_is_refused_without_listing_them(body):
    data = json.dumps(body).encode()
    tracemalloc.start()
    with pytest.raises(ApiError) as refusal:
        ChatCompletion.parse(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (refusal.value.__context__.error_count(), peak < 50e6) == (1, True)


def test_a_model_that_gives_no_numbers_fails_its_request_and_not_the_server(folder, monkeypatch):
    async def scenario():
        async with served(folder, queue=0) as (client, _, admission):
            with monkeypatch.context() as patch:
                patch.setattr(
                    admission.worker.engine.model, "step", lambda *_: np.full((1, 320), np.nan)
                )
                for stream, status in ((False, 500), (True, 200)):
                    reply = await client.post(CHAT, json=HI | {"stream": stream})
                    assert (reply.status, "not finite" in await reply.text()) == (status, True)
            assert (await client.post(CHAT, json=HI)).status == 200
            assert (await scrape(client))["kiln:request_errors_total 500"] == 2

    run(scenario())


def test_the_metrics_agree_with_the_replies_and_need_the_key(folder):
    key = {"headers": {"Authorization": "Bearer secret"}}
    asked = {"prompt": [5] * 40 + [1] + [5] * 9, "max_tokens": 4, "temperature": 0}

    async def scenario():
        async with served(folder, queue=0, key="secret") as (client, dialogue, _):
            asked["prompt"][40] = dialogue.stop_ids[0]  # where a prefix may end
            replies = [await client.post(TEXT, json=asked | {"n": n}, **key) for n in (1, 2)]
            usages = [(await reply.json())["usage"] for reply in replies]
            await client.post(TEXT, json={"prompt": ""}, **key)
            await client.get("/a/private/path", **key)
            assert (await client.get("/metrics")).status == 401
            assert (await (await client.get("/health")).json())["version"] == "v1"
            found = await scrape(client, **key)
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 41]
        assert sum(usage["completion_tokens"] for usage in usages) == 12
        expected = {
            "kiln:model_info v1": 1,
            "vllm:prompt_tokens_total": 100,
            "vllm:generation_tokens_total": 12,
            "vllm:prefix_cache_queries_total": 100,
            "vllm:prefix_cache_hits_total": 41,
            "vllm:request_success_total length": 3,
            "vllm:time_to_first_token_seconds_count": 3,
            "vllm:inter_token_latency_seconds_count": 9,
            "vllm:e2e_request_latency_seconds_count": 3,
            "vllm:num_requests_running": 0,
            "vllm:kv_cache_usage_perc": 0,
        } | {f"kiln:request_errors_total {status}": 1 for status in (400, 401, 404)}
        assert {name: found[name] for name in expected} == expected
        assert "private" not in str(found)

    run(scenario())


@pytest.mark.parametrize(("limit", "value"), [("_MOST_HELD", 2), ("_MOST_HELD_BYTES", 300)])
def test_requests_that_are_held_pass_the_queues_limit_but_have_one(
    folder, monkeypatch, limit, value
):
    monkeypatch.setattr(admitting, limit, value)

    async def scenario():
        async with served(folder, queue=0) as (client, _, admission):
            admission.hold()
            posts = [asyncio.ensure_future(client.post(CHAT, json=HI)) for _ in range(4)]
            assert (await next(asyncio.as_completed(posts))).status == 429
            assert (await scrape(client))["vllm:num_requests_waiting"] == 3
            admission.release()
            assert sorted([(await post).status for post in posts]) == [200, 200, 200, 429]

    run(scenario())


@pytest.mark.parametrize(
    ("key", "origins", "preflight", "post"),
    [
        (None, [], 403, 403),
        (None, ["http://other.test"], 403, 403),
        (None, ["http://other.test", "http://page.test"], 200, 200),
        (None, ["*"], 200, 200),
        ("secret", [], 403, 401),
        ("secret", ["http://page.test"], 200, 401),
    ],
)
def test_a_web_page_gets_work_and_replies_only_from_an_allowed_origin(
    folder, key, origins, preflight, post
):
    page = {"Origin": "http://page.test"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}

    async def scenario():
        async with served(folder, 0, key, origins) as (client, _, _):
            replies = [
                await client.options(CHAT, headers=page | asking),
                await client.post(CHAT, data=json.dumps(HI | {"stream": True}), headers=page),
            ]
            assert [reply.status for reply in replies] == [preflight, post]
            readers = {reply.headers.get("Access-Control-Allow-Origin") for reply in replies}
            assert readers == {page["Origin"] if preflight == 200 else None}
            await replies[1].read()
            known = page | {"Authorization": f"Bearer {key}"} if key else {}
            assert (await client.post(CHAT, data=json.dumps(HI), headers=known)).status == 200

    run(scenario())


def test_an_origin_is_spelled_as_browsers_do_or_refused():
    given = [" HTTPS://App.Example:443/", "http://[::1]:3000", "tauri://localhost"]
    assert list(map(parse_origin, given)) == ["https://app.example", *given[1:]]
    for wrong in ("", "null", "localhost:3000", "http://a/b", "http://*.example", "http://a,b"):
        with pytest.raises(InputError, match="Give a scheme, a host"):
            parse_origin(wrong)
