"""One server with a real embedder, reranker and vision model, asked by OpenAI's client."""

import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.request import urlopen

import numpy as np
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from modelkiln.checks.images import photograph
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.store.index import read_index
from support import ROOT, kiln, wait_for, write_manifest
from support.delivery import deliver
from support.retrievers import MARCO, MINILM, pooled_task, pulled_real, write_small
from support.serving import health, serving
from support.vision import SMOLVLM, showing

pytestmark = pytest.mark.xdist_group("several models")
DOCUMENTS = ["Bees dance to tell of flowers.", "A kiln reaches 1,200 degrees.", "Rain is wet."]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    base, models = (
        tmp_path_factory.mktemp("several"),
        {"embedder": MINILM, "reranker": MARCO, "assistant": SMOLVLM},
    )
    return [pulled_real(base, model, name) for name, model in models.items()]


@pytest.fixture(scope="module")
def client(folders):
    with serving(*folders) as client:
        yield client


def embed(client, given, model="embedder", **options):
    reply = client.embeddings.create(model=model, input=given, **options)
    return np.array([each.embedding for each in reply.data])


def rerank(client, **body):
    return client.post("/rerank", cast_to=object, body={"query": "How hot is it?"} | body)


def test_the_example_in_the_docs_searches_answers_and_describes(client, tmp_path):
    page = (ROOT / "docs" / "search-and-vision.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.S)[1]
    shutil.copyfile(photograph(), tmp_path / "photo.jpg")
    program = example.replace("http://127.0.0.1:8000/v1", str(client.base_url))
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    best, answer, picture = said.splitlines()
    assert "1,200" in best
    assert re.search("1,?200", answer)
    assert re.search("pagoda|temple|tower|building", picture.lower())


def test_every_form_of_input_gives_the_same_vectors(client, folders):
    ids = [InputFormat.of_folder(folders[0]).text(text).ids for text in DOCUMENTS]
    vectors = embed(client, DOCUMENTS)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert np.array_equal(vectors, embed(client, ids, encoding_format="float", dimensions=384))
    assert np.array_equal(vectors[1:], [*embed(client, DOCUMENTS[1]), *embed(client, ids[2])])
    reply = client.embeddings.create(model="", input=DOCUMENTS)
    assert (reply.model, reply.usage.prompt_tokens) == ("embedder", sum(map(len, ids)))
    with ThreadPoolExecutor(9) as pool:
        together = list(pool.map(partial(embed, client), DOCUMENTS * 3))
    assert np.array_equal(np.concatenate(together), np.tile(vectors, (3, 1)))


@pytest.mark.parametrize("model", [None, "embedder"])
def test_documents_come_back_in_order_with_their_places(client, model):
    reply = rerank(client, model=model, documents=[{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], top_n=2)
    first, second = reply["results"]
    assert (reply["model"], first["index"]) == (model or "reranker", 1)
    assert first["document"] == {"text": DOCUMENTS[1]}
    assert first["relevance_score"] > second["relevance_score"]


def test_a_long_input_is_refused_unless_it_may_be_cut(client):
    long = "word " * 100_000
    for ask in (partial(embed, client, [long]), partial(rerank, client, documents=[long])):
        with pytest.raises(openai.BadRequestError, match="truncate_prompt_tokens") as caught:
            ask()
        assert caught.value.code == "context_length_exceeded"
    cut = embed(client, long, extra_body={"truncate_prompt_tokens": -1})
    assert np.array_equal(cut, embed(client, "word " * 254))
    assert (
        rerank(client, documents=[long], truncate_prompt_tokens=20)["usage"]["total_tokens"] == 20
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/embeddings", {"input": []}, 400, "at least 1 item"),
        ("/embeddings", {"input": ["a"] * 2049}, 400, "at most 2048"),
        ("/embeddings", {"input": [[]]}, 400, "is empty"),
        ("/embeddings", {"input": [30522]}, 400, "tokens are 0 to 30521"),
        ("/embeddings", {"input": [-1]}, 400, "greater than or equal to 0"),
        ("/embeddings", {"input": "a", "dimensions": 64}, 400, "trained for 384 alone"),
        ("/embeddings", {"input": "a", "prompt_name": "title"}, 400, "no prompt 'title'"),
        ("/embeddings", {"input": "a", "normalize": False}, 400, "does not support normalize"),
        ("/embeddings", {"input": "a", "model": "ada"}, 404, "only embedder, reranker, assistant"),
        ("/embeddings", {"input": "a", "model": "reranker"}, 400, "POST to /v1/rerank"),
        ("/embeddings", {"input": "a", "model": "assistant"}, 400, "is a chat model"),
        ("/completions", {"prompt": "a", "model": "embedder"}, 400, "POST to /v1/embeddings"),
        ("/rerank", {"query": "a", "documents": [1]}, 400, "documents.0"),
        (
            "/chat/completions",
            {"messages": showing("http://127.0.0.1:9/a.png")},
            400,
            "fetches no URL",
        ),
    ],
)
def test_a_faulty_request_is_told_its_cause(client, path, body, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        client.post(path, cast_to=object, body=body)
    assert caught.value.status_code == status


def test_each_model_is_listed_and_counted_by_itself(client):
    tasks = {card.id: card.task for card in client.models.list()}
    assert tasks == {"embedder": "embedding", "reranker": "rerank", "assistant": "chat"}
    assert health(client)["versions"].keys() == tasks.keys()

    def counts():
        page = urlopen(str(client.base_url).replace("v1/", "metrics")).read().decode()
        (family,) = [
            f for f in text_string_to_metric_families(page) if f.name == "vllm:prompt_tokens"
        ]
        return {sample.labels["model_name"]: sample.value for sample in family.samples}

    before = counts()
    embed(client, "a")
    assert counts() == before | {"embedder": before["embedder"] + 3}


def test_two_folders_of_one_name_are_refused(folders):
    assert "are both embedder" in kiln("serve", folders[0], folders[0], expect=2).stderr


def test_a_reload_replaces_one_model_and_leaves_the_others(tmp_path, folder_store, folders):
    source, device = write_small(tmp_path / "model", "gemma2-q0f16"), tmp_path / "device"

    def publish_and_sync(**more):
        tasks = [
            pooled_task(source, name, destination=name, **own)
            for name, own in (("a", more), ("b", {}))
        ]
        deliver(write_manifest(tmp_path, *tasks), folder_store)
        kiln("sync", "a", "b", "--store", folder_store.address, "--output", device)
        return {name: entry.version for name, entry in read_index(folder_store).models.items()}

    first = publish_and_sync()
    with serving(device / "a" / "current", device / "b" / "current") as client:
        whole, runners = (
            embed(client, "Hi", "a")[0],
            {*psutil.Process(client.process.pid).children()},
        )
        second = publish_and_sync(matryoshka=True)
        kiln("reload", device / "a" / "current")
        assert health(client)["versions"] == second != first
        assert len(runners & {*psutil.Process(client.process.pid).children()}) == 1
        assert np.array_equal(embed(client, "Hi", "a", dimensions=8)[0], whole[:8])
        with pytest.raises(openai.BadRequestError, match="Name one"):
            embed(client, "Hi", "")
        (device / "a" / "current").unlink()
        client.process.send_signal(signal.SIGHUP)
        wait_for(lambda: [card.id for card in client.models.list()] == ["b"], "one model", 30)
        assert np.array_equal(embed(client, "Hi", "b")[0], whole)
