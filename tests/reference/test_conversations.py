"""The conversations that calibration adds, in each model's own template."""

from unittest.mock import patch

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from modelkiln.quantization import calibrated
from modelkiln.reference import conversations
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.source.vocabulary import read_vocabulary
from support.models import edit_json, write_model

BOS, IM_START = 1, 3
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"


def written(folder, template):
    edit_json(write_model(folder) / "tokenizer_config.json", chat_template=template)
    vocabulary = read_vocabulary(open_source(str(folder)), 512)
    return vocabulary.loaded.decode(conversations.tokens(vocabulary), skip_special_tokens=False)


def test_a_template_writes_those_that_it_takes(tmp_path):
    every, some = written(tmp_path / "a", TURNS), written(tmp_path / "b", NO_SYSTEM + TURNS)
    assert '<|im_start|>assistant\n{"name": "Wanjiru"' in every
    assert "Porto" not in every  # which needs tools
    assert some.startswith("<|im_start|>user\nWhy does my bread")
    assert "Wanjiru" not in some


@pytest.mark.parametrize("template", ["", "{% if %}", "{{ 1 / 0 }}"])
def test_a_model_with_no_usable_template_gets_none(tmp_path, template):
    assert written(tmp_path, template) == ""


def calibration_set(folder, template):
    written(folder, template)
    with patch.object(calibrated, "with_torch") as with_torch:
        source = open_source(str(folder))
        calibrated.Calibrated().write(source, "q4f16_1", folder, load_settings(), print)
    return with_torch.call_args.args[0].args[-1][0]


def test_calibration_adds_them_to_its_text(tmp_path):
    base, chat = calibration_set(tmp_path / "a", ""), calibration_set(tmp_path / "b", TURNS)
    assert chat[: len(base)] == base
    assert [len(sequence) for sequence in chat[len(base) :]] == [256] * 6
    assert chat[len(base)][0] == IM_START


@pytest.mark.parametrize("adds", [False, True])
def test_sequences_begin_with_bos_only_if_the_tokenizer_adds_it(tmp_path, adds):
    """Granite 4.0 names one that its prompts never have."""
    tokenizer = Tokenizer.from_file(str(write_model(tmp_path / "a") / "tokenizer.json"))
    if adds:
        tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    with patch(
        "support.models.write_tokenizer", lambda at: tokenizer.save(str(at / "tokenizer.json"))
    ):
        sequences = calibration_set(tmp_path / "b", TURNS)
    assert {sequence[0] == BOS for sequence in sequences} == {adds}
