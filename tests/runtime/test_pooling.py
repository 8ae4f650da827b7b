"""A real embedder's inputs and pooling, beside sentence-transformers with the same files."""

from itertools import product

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from modelkiln.runtime.chat.prompter import load_tokenizer
from modelkiln.runtime.folder import open_encoder
from modelkiln.runtime.pooling.encoder import Encoder, Input
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.pooling.scheduler import PoolingEngine, PoolingRequest
from modelkiln.runtime.pooling.settings import Pooling
from modelkiln.runtime.probe import relative_error
from modelkiln.source import open_source
from modelkiln.source.pooling import read_pooling
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.targets import Target
from support import CPU, THREADS
from support.models import edit_json
from support.retrievers import MINILM, copy_of, pulled_real, write_modules

pytestmark = pytest.mark.xdist_group("embedders")
TEXTS = ["A kiln fires CLAY.", "", " Él bebió 茶\r\n", "Bees dance. " * 200]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pulled_real(tmp_path_factory.mktemp("minilm"), MINILM, "embedder")


def opened(folder, source):
    source = open_source(str(source))
    pooling, tokenizer = read_pooling(source, "embedding"), read_vocabulary(source, 30522).loaded
    encoder = Encoder(folder, folder / f"{CPU}.so", pooling=pooling, threads=THREADS)
    return encoder, InputFormat(tokenizer, pooling, "embedding", 256)


EVERY_MODE = ["weightedmean", "cls", "max", "mean_sqrt_len_tokens", "lasttoken", "mean"]
PROMPTS = {"query": "Find this: ", "document": "Text: "}


@pytest.mark.parametrize(
    ("pooling", "model", "tokenizer"),
    [
        ({"pooling_mode": EVERY_MODE}, {"similarity_fn_name": "manhattan"}, {}),
        (
            {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
            {"truncate_dim": 500},
            {},
        ),
        ({"pooling_mode": EVERY_MODE, "include_prompt": False}, {"prompts": PROMPTS}, {}),
        (
            {},
            {"prompts": {"a": "So: "}, "default_prompt_name": "a", "similarity_fn_name": "dot"},
            {},
        ),
        ({}, {"similarity_fn_name": "euclidean"}, {"truncation_side": "left"}),
    ],
)
def test_vectors_and_scores_are_those_of_sentence_transformers(
    folder, tmp_path, pooling, model, tokenizer
):
    write_modules(copy_of(MINILM, tmp_path), "Pooling", **pooling)
    edit_json(tmp_path / "config_sentence_transformers.json", **model)
    edit_json(tmp_path / "tokenizer_config.json", **tokenizer)
    (encoder, form), theirs = (
        opened(folder, tmp_path),
        SentenceTransformer(str(tmp_path), device="cpu"),
    )
    plain = form.vectors(encoder.encode([form.text(text, truncate=256) for text in TEXTS]))
    assert max(map(relative_error, plain, theirs.encode(TEXTS))) < 0.003
    scores = form.scores(encoder.encode(form.ranking("ovens", TEXTS, 256)))
    expected = theirs.similarity(theirs.encode_query(["ovens"]), theirs.encode_document(TEXTS))
    assert relative_error(scores, expected[0].numpy()) < 0.003


def test_a_batch_changes_no_bit_of_a_vector(folder):
    form, draw = InputFormat.of_folder(folder), np.random.default_rng(0)
    encoder = open_encoder(folder, Target.parse(CPU), form, THREADS)
    inputs = [Input(draw.integers(999, 9999, n).tolist()) for n in (1, 255, 13, 256, 33, 12, 190)]
    assert np.array_equal(encoder.encode(inputs), [encoder.step([each])[0] for each in inputs])


def test_a_vocabulary_alone_gives_the_tokens_of_its_tokenizer(folder, tmp_path):
    source = open_source(MINILM)
    (copy_of(MINILM, tmp_path) / "tokenizer.json").unlink()
    listed = (source.fetch(["vocab.txt"]) / "vocab.txt").read_bytes()
    (tmp_path / "vocab.txt").write_bytes(b"\xef\xbb\xbf" + listed.replace(b"\n", b"\r\n"))
    ours, whole = opened(folder, tmp_path)[1], InputFormat.of_folder(folder)
    assert ours.ranking(TEXTS[0], TEXTS, 256) == whole.ranking(TEXTS[0], TEXTS, 256)


def test_a_pair_is_cut_as_tokenizers_cuts_it_and_markers_stay_text(folder):
    content = (folder / "tokenizer.json").read_text()
    form, theirs = (
        InputFormat(load_tokenizer(content), Pooling(modes=["cls"]), "rerank", 12),
        load_tokenizer(content),
    )
    for limit, first, second in product((11, 12), range(12), range(1, 12)):
        query, document = (" ".join(map(str, range(count))) for count in (first, second))
        theirs.enable_truncation(limit)
        expected = theirs.encode(query, document)
        assert form.ranking(query, [document], limit) == [Input(expected.ids, expected.type_ids)]
    assert form.ranking("[SEP]", ["a"])[0].ids.count(theirs.token_to_id("[SEP]")) == 2


class _Counting:
    step_tokens = 10

    def step(self, inputs):
        return np.array([[sum(each.ids)] for each in inputs], float)


def test_a_query_passes_a_long_request_which_still_ends():
    engine, long = PoolingEngine(_Counting()), PoolingRequest([Input([n] * 10) for n in range(6)])
    engine.add(long)
    engine.add(query := PoolingRequest([Input([1] * 10)]))
    assert [output.request for output in engine.step()] == [query]
    for _ in range(11):
        engine.add(PoolingRequest([Input([1] * 10)]))
        engine.step()
    assert np.ravel(long.rows).tolist() == [0, 10, 20, 30, 40, 50]
