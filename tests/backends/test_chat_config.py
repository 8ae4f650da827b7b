import pytest

from modelkiln.backends.chat_config import own_chat_config
from modelkiln.source import open_source
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.weights.design import own_design
from support.models import CASES, SMOLLM, case

CONTEXTS = {"phi3": 128, "gemma2": 512}
"""By default, LongRoPE stays within its short factors, and a window does not end the context."""


@pytest.mark.parametrize("name", CASES)
def test_the_chat_config_is_what_mlc_llm_writes(name):
    config, expected = case(name)["config"], case(name)["chat_config"]
    if name in CONTEXTS:
        for section in (expected, expected["model_config"]):
            section |= dict.fromkeys(["context_window_size", "prefill_chunk_size"], CONTEXTS[name])
    made = own_chat_config(own_design(config, "q0f16", {}, None), {}, config)
    assert made == expected | {"quantization": "q0f16"}


def test_a_real_models_chat_config_is_what_mlc_llm_writes(tmp_path):
    source = open_source(SMOLLM)
    vocabulary = read_vocabulary(source, source.config["vocab_size"])
    design = own_design(source.config, "q0f16", {}, vocabulary.active_size)
    made = own_chat_config(design, {}, source.read_json("generation_config.json"), source.config)
    made["tokenizer_files"] = vocabulary.write(source, tmp_path)
    assert made == case("SmolLM2-135M-Instruct")["chat_config"] | {"quantization": "q0f16"}
