"""The tokenizer.json that we write, against transformers' reading of the same source."""

import json
import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from modelkiln.reference import texts
from modelkiln.source import open_source
from modelkiln.source.vocabulary import read_vocabulary
from support.models import case, edit_json, pieces

LINES = texts.calibration(None).content.splitlines()
BITS = [
    *"<s> </s> <|endoftext|> <|user|> <tool>".split(),
    *"The ing 1234 I'LL \u00e9 e\u0301 \u732b . (x".split(),
    *(" ", " ", "  ", "\n", "\n\n", "\t"),
]
_draw = random.Random(0)
SAMPLES = ["".join(_draw.choices(BITS, k=_draw.randint(1, 9))) for _ in range(400)]
SAMPLES += texts.evaluation(None).content.splitlines()[:14]


def configure(folder, family, **settings):
    edit_json(folder / "config.json", **case(family)["config"] | {"vocab_size": 1000})
    edit_json(folder / "tokenizer_config.json", **settings)


def written(folder):
    """As an engine loads it: by the library alone, with nothing switched off."""
    source, output = open_source(str(folder)), folder / "output"
    output.mkdir(exist_ok=True)
    read_vocabulary(source, 1000).write(source, output)
    merges = json.loads((output / "tokenizer.json").read_bytes())["model"].get("merges", [])
    assert all(isinstance(merge, str) for merge in merges), "older engines read no pairs"
    return Tokenizer.from_file(str(output / "tokenizer.json"))


def assert_same_ids(folder):
    ours, theirs = written(folder), AutoTokenizer.from_pretrained(folder)
    for sample in SAMPLES:
        assert ours.encode(sample).ids == theirs(sample).input_ids, repr(sample)


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
USER = {"added_tokens_decoder": {"900": {"content": "<|user|>", "rstrip": True, "special": True}}}


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama2", LLAMA | {"legacy": False, "add_bos_token": True}, {}),
        ("llama2", LLAMA | {"legacy": True} | USER, {}),
        (
            "llama2",
            LLAMA | {"add_prefix_space": False, "additional_special_tokens": ["<tool>"]},
            {},
        ),
        ("llama2", LLAMA, {"user_defined_symbols": "<tool>"}),
        ("phi3", LLAMA | {"legacy": False} | USER, {}),
        ("phi3", LLAMA, {"user_defined_symbols": "<tool>"}),
        ("llama2", {}, {"model_type": "unigram", "remove_extra_whitespaces": True}),
        ("llama2", {}, {"normalization_rule_name": "nmt_nfkc"}),
        ("gemma2", {"bos_token": "<s>", "eos_token": "</s>"}, {"add_dummy_prefix": False}),
    ],
    ids=range(9),
)
def test_from_tokenizer_model(tmp_path, family, settings, options):
    (tmp_path / "tokenizer.model").write_bytes(pieces(**options))
    configure(tmp_path, family, **settings)
    assert_same_ids(tmp_path)


@pytest.mark.parametrize("legacy", [True, False])
def test_from_a_llamas_tokenizer_json_with_the_older_normalizer(tmp_path, legacy):
    (tmp_path / "tokenizer.model").write_bytes(pieces())
    configure(tmp_path, "llama2")
    written(tmp_path).save(str(tmp_path / "tokenizer.json"))
    assert "Prepend" in (tmp_path / "tokenizer.json").read_text()
    configure(tmp_path, "llama2", **LLAMA, legacy=legacy)
    assert_same_ids(tmp_path)


def trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<|endoftext|>", "<|padding|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(LINES[:40] + [s for s in SAMPLES if "<" not in s], trainer)
    return tokenizer


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {}), ("gpt2", {"add_prefix_space": True}), ("gpt_neox", USER), ("qwen2", USER)],
    ids=range(4),
)
def test_from_vocab_and_merges(tmp_path, family, settings):
    trained().model.save(str(tmp_path))
    configure(tmp_path, family, **settings)
    assert_same_ids(tmp_path)


def test_truncation_and_padding_that_training_saved_are_switched_off(tmp_path):
    tokenizer = trained()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path, "llama3", tokenizer_class="PreTrainedTokenizerFast")
    assert_same_ids(tmp_path)
