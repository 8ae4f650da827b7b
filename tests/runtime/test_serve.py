"""OpenAI's API, over the model that answers everything with lorem ipsum."""

import json
import shutil
import socket

import openai
import pytest
import urllib3

from modelkiln.source.lorem import WORDS
from support import kiln
from support.serving import ask, pulled, serving, text_of

pytestmark = pytest.mark.xdist_group("serve")
KEY, WHOLE = "a secret", "".join(f" {word}" for word in WORDS)
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pulled(tmp_path_factory.mktemp("lorem"))


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder, "--cache-tokens", 64, key=KEY, KILN_API_KEY=KEY) as client:
        yield client


def send(client, path, body=None, key=KEY, **options):
    method, url = "GET" if body is None else "POST", str(client.base_url.join(path))
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return urllib3.request(method, url, body=data, headers=headers, retries=False, **options)


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({}, WHOLE, "stop", len(WORDS) + 1),
        ({"max_tokens": 2}, " Lorem ipsum", "length", 2),
        ({"max_completion_tokens": 1}, " Lorem", "length", 1),
        ({"stop": "m dolor s"}, " Lorem ipsu", "stop", 4),
        ({"stop": ["never", "ipsum!"], "max_tokens": 2}, " Lorem ipsum", "length", 2),
        ({"n": 1, "user": "me", "tools": [], "logprobs": False}, WHOLE, "stop", len(WORDS) + 1),
    ],
)
def test_an_answer_is_the_same_whole_and_streamed(client, options, text, reason, tokens):
    whole = ask(client, "Hi", **options)
    assert (text_of(whole), whole.choices[0].finish_reason) == (text, reason)
    assert (whole.object, whole.model) == ("chat.completion", "tiny-q4f16_1-MLC")
    usage = {"prompt_tokens": 2, "completion_tokens": tokens, "total_tokens": 2 + tokens}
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
        ("chat/completions", {"messages": [{"role": "tool"}]}, 400, "messages.0.role", "'user'"),
        ("chat/completions", {"messages": HELLO, "top_p": 2}, 400, "top_p", "equal to 1"),
        ("chat/completions", {"messages": HELLO, "n": 2}, 400, "n", "MLC's engine"),
        ("chat/completions", {"messages": HELLO, "tools": [{}]}, 400, "tools", "MLC's engine"),
        ("completions", {"prompt": "x" * 64, "stream": True}, 400, "prompt", "64 tokens, and"),
        ("completions", {"prompt": ["a", "b"]}, 400, "prompt", "at most 1"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', 400, "temperature", "finite"),
        ("completions", iter([b" " * 10**5] * 11), 413, None, "over 1.0 MB"),
        ("completions", None, 405, None, "POST to"),
        ("embeddings", {}, 404, None, "POST to"),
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


def test_a_port_in_use_an_empty_key_and_a_wrong_folder_are_named(client, folder):
    port = client.base_url.port
    assert "already in use" in kiln("serve", folder, "--port", port, expect=2).stderr
    assert "key is empty" in kiln("serve", folder, "--api-key", "", expect=2).stderr
    assert "no mlc-chat-config.json" in kiln("serve", folder.parent, expect=2).stderr


def test_a_model_that_gives_no_numbers_fails_its_request_and_not_the_server(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    shard = copy / "params_shard_0.bin"
    shard.write_bytes(b"\xff" * shard.stat().st_size)
    with serving(copy) as client:
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="not finite"):
                text_of(ask(client, "Hi", stream=stream))
