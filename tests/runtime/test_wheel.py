"""A consumer's whole way, as on JetPack 6: the wheel and its `serve` extra, on Python 3.10."""

import json
import os
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import urllib3

from support import ROOT, hidden_tool, wait_for
from support.models import SMOLLM
from support.serving import ask, pulled, serving, text_of

pytestmark = pytest.mark.xdist_group("wheel")
QUESTION = "What is the capital of France?"
ENDLESS = {"model": "any", "prompt": "1, 2, 3, 4,", "max_tokens": 8000, "temperature": 0}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    base, python = tmp_path_factory.mktemp("consumer"), hidden_tool("python3.10/bin/python3.10")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={base}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    uv, env = os.environ.get("UV"), base / "env"
    subprocess.run([python, "-m", "venv", env, *["--without-pip"] * bool(uv)], check=True)
    install = [uv, "pip", "install", "--python", env] if uv else [env / "bin" / "pip", "install"]
    wanted = [f"{next(base.glob('*.whl'))}[serve]", "--constraint", "requirements/pins.txt"]
    subprocess.run([*install, "--quiet", *wanted], cwd=ROOT, check=True)
    pulled(base / "builder", SMOLLM, conv_template="chatml")
    return base


def run(home, *arguments, stdin=None):
    command = [home / "env" / "bin" / "kiln", *map(str, arguments)]
    done = subprocess.run(command, cwd=home, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def printed(home):
    """The commands that a pull prints."""
    said = run(home, "pull", "tiny-q4f16_1-MLC", "--store", "builder/store", "--output", "a model")
    return [shlex.split(line) for line in said.splitlines() if not line.startswith("#")]


@pytest.fixture(scope="module")
def client(home, printed):
    kiln, command, folder = printed[-1]
    assert command == "serve"
    with serving(home / folder, "--queue", 1, command=[kiln]) as client:
        yield client


def test_the_extra_brings_no_compiler_torch_or_airflow(home):
    installed = " ".join(p.name for p in home.glob("env/lib/python3.10/site-packages/*.dist-info"))
    assert "apache_tvm" in installed
    assert [word for word in ("nvrtc", "nvcc", "torch", "airflow") if word in installed] == []


def test_the_selftest_passes(home, printed):
    assert printed[0][1] == "selftest"
    report = json.loads(run(home, *printed[0][1:], "--json"))
    assert (report["against"], report["logit_error"] < 0.005) == ("logits", True)
    assert report["peak_memory"] > 70e6, "it holds the weights"


def test_the_server_says_what_kiln_chat_says_whole_and_streamed(home, client):
    expected = run(home, "chat", "a model", QUESTION, "--max-tokens", 24)[:-1]
    assert "Paris" in expected
    for stream in (False, True):
        assert text_of(ask(client, QUESTION, max_tokens=24, stream=stream)) == expected


def test_a_conversation_remembers_as_the_server_does(home, client):
    system, turns = "You answer in one sentence.", ["My name is Ada.", "What is my name?"]
    messages, expected = [{"role": "system", "content": system}], ""
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        messages.append(
            {"role": "assistant", "content": text_of(ask(client, messages, max_tokens=16))}
        )
        expected += messages[-1]["content"] + "\n"
    assert "Ada" in messages[-1]["content"]
    chat = ("chat", "a model", "--system", system, "--max-tokens", 16)
    assert run(home, *chat, stdin="\ufeff" + "\r".join(turns) + "\r\n\r\n") == expected


def test_eight_clients_at_once_get_the_answers_that_they_get_alone(client):
    def answer(n):
        question, how = "Tell me a story. " * (n + 1), {"temperature": n % 2, "seed": n}
        return text_of(ask(client, question, max_tokens=8 + n, stream=n > 3, **how))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))


def test_a_full_queue_is_refused_and_clients_that_leave_free_their_places(client):
    def count():
        return urllib3.request("GET", str(client.base_url.join("/health"))).json()["requests"]

    streams = [client.completions.create(**ENDLESS, stream=True) for _ in range(8)]
    body = json.dumps(ENDLESS)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as unstreamed:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: kiln\r\nContent-Length: {len(body)}\r\n"
        unstreamed.sendall(f"{head}\r\n{body}".encode())
        wait_for(lambda: count() == 9, "a full queue")
        with pytest.raises(openai.RateLimitError, match="9 requests already"):
            ask(client, QUESTION)
    wait_for(lambda: count() == 8, "the unstreamed request to go", 60)
    for stream in streams:
        stream.close()
    wait_for(lambda: count() == 0, "the streams to go", 60)
    assert "Paris" in text_of(ask(client, QUESTION, max_tokens=12))
