"""OpenAI's API, over the model that answers everything with lorem ipsum."""

import gzip
import json
import socket
from contextlib import ExitStack

import openai
import pytest
import urllib3

from modelkiln.source.lorem import WORDS
from support import kiln
from support.serving import ask, pulled_once, serving, text_of

pytestmark = pytest.mark.xdist_group("serve")
KEY, WHOLE = "a secret", "".join(f" {word}" for word in WORDS)
HELLO = [{"role": "user", "content": "Hi"}]
GZIPPED = gzip.compress(b'{"prompt": "a", "temperature": 0}')
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
NEUTRAL = {"n": 1, "user": "me", "logprobs": False, "top_logprobs": 0, "verbosity": "medium"}
NEUTRAL |= {"tools": TOOLS, "tool_choice": "none", "function_call": "none", "functions": []}
NEUTRAL |= {"reasoning_effort": "none", "response_format": {"type": "text"}, "logit_bias": {}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pulled_once(tmp_path_factory.mktemp("lorem"))


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder, "--cache-tokens", 64, key=KEY, KILN_API_KEY=KEY) as client:
        yield client


def send(client, path, body=None, key=KEY, headers=()):
    method, url = "GET" if body is None else "POST", str(client.base_url.join(path))
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
    return urllib3.request(method, url, body=data, headers=headers, retries=False)


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({}, WHOLE, "stop", len(WORDS) + 1),
        ({"max_tokens": 2}, " Lorem ipsum", "length", 2),
        ({"max_completion_tokens": 1}, " Lorem", "length", 1),
        ({"stop": "m dolor s"}, " Lorem ipsu", "stop", 4),
        ({"stop": ["never", "ipsum!"], "max_tokens": 2}, " Lorem ipsum", "length", 2),
        (NEUTRAL, WHOLE, "stop", len(WORDS) + 1),
    ],
)
def test_an_answer_is_the_same_whole_and_streamed(client, options, text, reason, tokens):
    whole = ask(client, "Hi", **options)
    assert (text_of(whole), whole.choices[0].finish_reason) == (text, reason)
    assert (whole.object, whole.model) == ("chat.completion", "tiny-q4f16_1-MLC")
    usage = {"prompt_tokens": 2, "completion_tokens": tokens, "total_tokens": 2 + tokens}
    usage["prompt_tokens_details"] = {"cached_tokens": 0}
    assert whole.usage.model_dump(exclude_none=True) == usage

    with client.chat.completions.stream(
        model="any",
        messages=HELLO,
        temperature=0,
        stream_options={"include_usage": True},
        **options,
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    *middle, last, counts = chunks
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == text
    assert (middle[0].choices[0].delta.role, last.choices[0].finish_reason) == ("assistant", reason)
    assert (counts.choices, counts.usage, len({c.id for c in chunks})) == ([], whole.usage, 1)


def test_a_text_is_continued_by_sixteen_tokens_unless_more_are_asked(client):
    asked = {"model": "any", "prompt": " Lorem", "temperature": 0}
    (choice,) = client.completions.create(**asked).choices
    assert (choice.text.split(), choice.finish_reason) == (WORDS[1:17], "length")
    chunks = client.completions.create(**asked, max_tokens=99, stream=True)
    assert " Lorem" + "".join(chunk.choices[0].text for chunk in chunks) == WHOLE
    assert send(client, "completions", asked | {"stream": True}).data.endswith(b"data: [DONE]\n\n")


def test_each_prompt_of_a_list_gets_n_choices_and_token_ids_are_taken_as_they_are(client):
    asked = {"model": "any", "prompt": [" Lorem", [4], " dolor"], "n": 2, "max_tokens": 2}
    reply = client.completions.create(**asked, temperature=0)
    texts = [" ipsum dolor", " dolor sit", " sit amet"]
    wanted = dict(enumerate(text for text in texts for _ in range(2)))
    assert {choice.index: choice.text for choice in reply.choices} == wanted
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)
    streamed = dict.fromkeys(wanted, "")
    for chunk in client.completions.create(**asked, temperature=0, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == wanted


def test_n_answers_differ_and_the_first_is_that_of_its_seed_alone(client):
    asked = {"temperature": 2, "max_tokens": 40, "seed": 1}
    answers = [choice.message.content for choice in ask(client, "Hi", n=3, **asked).choices]
    assert (len(set(answers)), answers[0]) == (3, text_of(ask(client, "Hi", **asked)))


def test_a_chats_log_probabilities_spell_its_answer_and_no_sampling_changes_them(client):
    asked = {"logprobs": True, "top_logprobs": 3}
    (choice,) = ask(client, "Hi", **asked).choices
    tokens = choice.logprobs.content
    assert "".join(token.token for token in tokens) == WHOLE
    assert bytes(byte for token in tokens for byte in token.bytes) == WHOLE.encode()
    for token in tokens:
        best, second, third = token.top_logprobs
        assert 0 >= token.logprob == best.logprob > second.logprob >= third.logprob
    chunks = [chunk.choices[0] for chunk in ask(client, "Hi", stream=True, **asked)]
    assert [t for chunk in chunks if chunk.logprobs for t in chunk.logprobs.content] == tokens
    (biased,) = ask(client, "Hi", logit_bias={"4": 100}, max_tokens=1, **asked).choices
    (forced,) = biased.logprobs.content
    assert (forced.token, forced.top_logprobs) == (" ipsum", tokens[0].top_logprobs)
    assert forced.logprob < tokens[0].logprob


def test_echo_scores_the_prompt_as_generating_it_would(client):
    asked = {"model": "any", "temperature": 0, "logprobs": 1, "echo": True}
    (made,) = client.completions.create(**asked, prompt="é Lorem", max_tokens=2).choices
    (given,) = client.completions.create(**asked, prompt=made.text, max_tokens=0).choices
    assert (made.text, given.text) == ("é Lorem ipsum dolor",) * 2
    for choice in (made, given):
        assert choice.logprobs.tokens == [
            "bytes:\\xc3",
            "bytes:\\xa9",
            " Lorem",
            " ipsum",
            " dolor",
        ]
        assert choice.logprobs.text_offset == [0, 0, 1, 7, 13]
    first, *rest = given.logprobs.token_logprobs
    assert (first, rest) == (None, pytest.approx(made.logprobs.token_logprobs[1:], abs=0.01))
    assert given.logprobs.top_logprobs[-1] == {" dolor": rest[-1]}
    chunks = client.completions.create(**asked, prompt="é Lorem", max_tokens=2, stream=True)
    parts = [chunk.choices[0].logprobs for chunk in chunks][:-1]
    assert [n for part in parts for n in part.text_offset] == made.logprobs.text_offset


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_file_may_be_as_windows_saves_it(client, encoding):
    body = '{"prompt": "é", "temperature": 0, "max_tokens": 1}'.encode(encoding)
    assert send(client, "completions", body).json()["usage"]["prompt_tokens"] == 2


def test_an_answer_ends_where_the_context_does(client):
    reply = ask(client, "x" * 60, max_tokens=999)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (64, "length")


def test_sampling_follows_its_settings(client):
    def sampled(**how):
        return text_of(ask(client, "Hi", temperature=2, max_tokens=40, **how))

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=-2)
    assert sampled(seed=1, top_p=0.01) == WHOLE != sampled(seed=1)
    for more in ({"top_k": 1}, {"min_p": 0.9}, {"do_sample": False}):
        assert sampled(seed=1, extra_body=more) == WHOLE
    assert sampled(seed=1, logit_bias={"4": 100}) == " ipsum" * 40
    assert ask(client, "Hi", extra_body={"min_tokens": 30}).usage.completion_tokens > 30


def test_the_model_is_listed_and_only_health_needs_no_key(client):
    (model,) = client.models.list()
    assert client.models.retrieve(model.id).max_model_len == 64
    with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
        ask(client.with_options(api_key="a secre"), "Hi")
    assert [send(client, path, key=None).status for path in ("models", "/health")] == [401, 200]


@pytest.mark.parametrize(
    ("path", "body", "status", "param", "cause"),
    [
        ("chat/completions", b"\x81\x8d\x90", 400, None, "not text"),
        ("chat/completions", b"{", 400, None, "Invalid JSON"),
        ("chat/completions", b'{"messages": "\\ud800"}', 400, None, "Invalid JSON"),
        ("chat/completions", {"messages": []}, 400, "messages", "at least 1"),
        ("chat/completions", {"messages": [{"role": "bot"}]}, 400, "messages.0.role", "'user'"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "messages.0", "needs content"),
        ("chat/completions", {"messages": HELLO * 4097}, 400, "messages", "at most 4096"),
        ("chat/completions", {"messages": HELLO, "top_p": 2}, 400, "top_p", "equal to 1"),
        ("chat/completions", {"messages": HELLO, "n": 65}, 400, "n", "equal to 64"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 1}, 400, None, "needs logprobs"),
        ("chat/completions", {"messages": HELLO, "echo": True}, 400, "echo", "not support"),
        ("chat/completions", {"messages": HELLO, "tools": TOOLS}, 400, "tools", "tool_choice"),
        ("completions", {"prompt": "a", "logprobs": 21}, 400, "logprobs", "equal to 20"),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, None, "only with echo"),
        ("completions", {"prompt": [[1], [320]]}, 400, "prompt", "tokens are 0 to"),
        ("completions", {"prompt": [-1]}, 400, "prompt.0.tokens.0", "equal to 0"),
        ("completions", {"prompt": [[]]}, 400, "prompt", "is empty"),
        (
            "completions",
            {"prompt": "a", "add_special_tokens": False},
            400,
            "add_special_tokens",
            "not",
        ),
        (
            "completions",
            {"prompt": "a", "logit_bias": {"999": 1}},
            400,
            "logit_bias",
            "tokens are 0",
        ),
        ("completions", {"prompt": "x" * 999_000}, 400, "prompt", "maximum context length is 64"),
        ("completions", {"prompt": "x" * 64, "stream": True}, 400, "prompt", "64 tokens, and"),
        ("completions", {"prompt": ["a", "b"], "n": 33}, 400, None, "64 at most"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', 400, "temperature", "finite"),
        ("completions", iter([b" " * 10**5] * 11), 413, None, "over 1.0 MB"),
        ("completions", None, 405, None, "POST to"),
        ("moderations", {}, 404, None, "POST to"),
        ("embeddings", {}, 400, "model", "is a chat model"),
        ("models/other", None, 404, "model", "only tiny"),
    ],
)
def test_a_bad_request_gets_openais_error_with_its_cause(client, path, body, status, param, cause):
    reply = send(client, path, body)
    error = reply.json()["error"]
    assert (reply.status, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert cause in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


def test_an_oversized_body_is_refused_before_it_is_sent(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), 60) as link:
        head = f"Host: kiln\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 1000001"
        link.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert link.recv(12) == b"HTTP/1.1 413"


def test_a_port_in_use_and_an_empty_key_are_named(client, folder):
    port = client.base_url.port
    assert "already in use" in kiln("serve", folder, "--port", port, expect=2).stderr
    assert "key is empty" in kiln("serve", folder, "--api-key", "", expect=2).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "Set KILN_API_KEY, or give --no-api-key"),
        (["--no-api-key"], "kiln-build.json"),
        (["--api-key", KEY], "kiln-build.json"),
    ],
)
def test_beyond_loopback_it_goes_on_only_with_a_key_or_an_option(tmp_path, options, cause):
    """The folder is empty, so that nothing is ever served there."""
    done = kiln("serve", tmp_path, "--host", "0.0.0.0", "--port", 0, *options, expect=2)
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("encoding", "body", "status", "cause"),
    [
        ("gzip", GZIPPED, 200, "Lorem"),
        ("gzip", b"{}", 400, "not valid gzip"),
        ("gzip", GZIPPED[:-4], 400, "not valid gzip"),
        ("gzip", gzip.compress(bytes(10**7)), 413, "over 1.0 MB"),
        ("br", b"{}", 415, "plain, or in gzip"),
    ],
    ids=["whole", "not gzip", "cut short", "too large", "brotli"],
)
def test_a_compressed_body_is_read_or_refused_by_name(client, encoding, body, status, cause):
    reply = send(client, "completions", body, headers={"Content-Encoding": encoding})
    assert (reply.status, cause in reply.data.decode()) == (status, True)


def test_clients_that_are_silent_or_do_not_read_are_closed(folder):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: kiln\r\nContent-Length: 9\r\n"
    with (
        serving(folder, "--client-timeout", 1, "--batch", 1, "--queue", 0) as client,
        ExitStack() as stack,
    ):
        address = (client.base_url.host, client.base_url.port)
        silent, in_head, in_body, deaf = (
            stack.enter_context(socket.create_connection(address, 60)) for _ in range(4)
        )
        in_head.sendall(head)
        in_body.sendall(head + b"\r\n{")
        assert text_of(ask(client, "Hi")) == WHOLE, "they hold no place"
        with pytest.raises(ConnectionError):  # each reply repeats the path, and none is read
            deaf.sendall(b"GET /%s HTTP/1.1\r\nHost: kiln\r\n\r\n" % (b"x" * 8000) * 8000)
        assert (silent.recv(1), in_head.recv(1), in_body.recv(12)) == (b"", b"", b"HTTP/1.1 408")
