import io
import json

import pytest
import sentencepiece

from modelkiln.errors import InputError
from modelkiln.reference import texts
from modelkiln.runtime.chat.prompter import load_tokenizer
from modelkiln.source import open_source
from modelkiln.source.vocabulary import read_vocabulary
from support.models import SMOLLM, edit_json, write_model

SIZE = 261


def vocabulary(folder, rows=512):
    return read_vocabulary(open_source(str(folder)), rows)


def test_padding_is_spare_rows_or_dummy_tokens_and_real_added_tokens_are_kept(tmp_path):
    assert vocabulary(write_model(tmp_path)).active_size == SIZE
    added = {"<tool>": SIZE, "<dummy000>": SIZE + 1, "<dummy001>": SIZE + 2}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added), "utf-16")
    found = vocabulary(tmp_path)
    assert found.active_size == SIZE + 1
    assert load_tokenizer(json.dumps(found.tokenizer)).encode("<tool>").ids == [SIZE]


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        (
            '{"<a>": 512, "<b>": 600}',
            r"past the embedding's 512 rows: '<a>' \(512\), '<b>' \(600\)",
        ),
        ('{"<s>": 300}', r"duplicate tokens: '<s>' \(ids \[1, 300\]\)"),
        ('{"<a>": 300, "<a>": 301}', r"duplicate tokens: '<a>' \(ids \[300, 301\]\)"),
        ('{"<a>": 2}', r"duplicate tokens: id 2 \(\['</s>', '<a>'\]\)"),
        ('{"<dummy0>": 261, "<a>": 262}', "padding before real tokens"),
        ('{"<a>": "x"}', "malformed"),
        ('{"<a>": 261.5}', "261.5 is not a whole number"),
        ('{"<a>": -1}', "past the embedding"),
        ('{"<a>": 300}', "gap in its ids, so '<a>' would get 261 in place of 300"),
    ],
)
def test_a_vocabulary_that_does_not_fit_is_refused_with_a_list(tmp_path, added, cause):
    (write_model(tmp_path) / "added_tokens.json").write_text(added)
    with pytest.raises(InputError, match=cause):
        vocabulary(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    "change",
    [
        {"eos_token_id": 512},
        {"eos_token_id": [2, "3"]},
        {"bos_token_id": -1},
        {"pad_token_id": 0.5},
    ],
)
def test_a_configs_token_id_must_be_a_row_of_the_embedding(tmp_path, file, change):
    edit_json(write_model(tmp_path) / file, **change)
    with pytest.raises(InputError, match=f"{file} of .* has the {next(iter(change))}"):
        vocabulary(tmp_path)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_pad_token_past_the_embedding_is_left_out(tmp_path, numbered):
    edit_json(write_model(tmp_path, pad_token_id=SIZE) / "tokenizer_config.json", pad_token="<p>")
    if numbered:
        edit_json(tmp_path / "added_tokens.json", **{"<p>": SIZE})
    found = vocabulary(tmp_path, SIZE)
    assert (found.dropped, found.active_size) == (["<p>"], SIZE)
    assert found.loaded.encode("<p>").tokens == ["<", "p", ">"]
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<p>")
    with pytest.raises(InputError, match="past the embedding"):
        vocabulary(tmp_path, SIZE)


def test_a_token_listed_twice_is_refused(tmp_path):
    path = write_model(tmp_path) / "tokenizer.json"
    edit_json(path, added_tokens=json.loads(path.read_text())["added_tokens"][:1] * 2)
    with pytest.raises(InputError, match="listed twice"):
        vocabulary(tmp_path)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_tokenizer_model_alone_tokenizes_as_sentencepiece_does(tmp_path, kind):
    lines = texts.calibration(None).content.splitlines()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=kind,
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (write_model(tmp_path, tokenizer=False) / "tokenizer.model").write_bytes(model.getvalue())
    found = vocabulary(tmp_path, 1000)
    ours, theirs = (
        load_tokenizer(json.dumps(found.tokenizer)),
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()),
    )
    for line in filter(None, texts.evaluation(None).content.splitlines()[:14]):
        assert ours.encode(line).ids == theirs.encode(line)
    assert ours.encode("</s>").ids == [2]
    assert (found.active_size, found.bos, found.eos) == (900, 1, [2])
    assert found.info == {
        "token_postproc_method": "byte_fallback",
        "prepend_space_in_encode": True,
        "strip_space_in_decode": True,
    }


def test_vocab_and_merges_alone_tokenize_as_tokenizer_json_does(tmp_path):
    source = open_source("HF://distilbert/distilgpt2")
    folder = source.fetch(source.small_files)
    for name in ("config.json", "vocab.json", "merges.txt"):
        (tmp_path / name).symlink_to(folder / name)
    sample = texts.evaluation(None).content + "<|endoftext|>"
    ours, theirs = (
        load_tokenizer(json.dumps(vocabulary(f, 50257).tokenizer)) for f in (tmp_path, folder)
    )
    assert ours.encode(sample).ids == theirs.encode(sample).ids


def test_a_byte_level_tokenizer_says_so():
    assert read_vocabulary(open_source(SMOLLM), 49152).info == {
        "token_postproc_method": "byte_level",
        "prepend_space_in_encode": False,
        "strip_space_in_decode": False,
    }
