import pytest

from modelkiln.backends.chat_config import own_chat_config
from modelkiln.source import open_source
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.weights.design import own_design
from support.models import MLC_CASES, SMOLLM, case

CONTEXTS = {"phi3": 128, "phi4": 128} | dict.fromkeys(
    ["gemma2", "gemma3", "gemma3_text", "mistral"], 512
)
"""By default, LongRoPE stays within its short factors, and a window does not end the context."""


@pytest.mark.parametrize("name", MLC_CASES)
def test_the_chat_config_is_what_mlc_llm_writes(name):
    config, expected = case(name)["config"], case(name)["chat_config"]
    if name in CONTEXTS:
        for section in (expected, expected["model_config"]):
            section |= dict.fromkeys(["context_window_size", "prefill_chunk_size"], CONTEXTS[name])
    made = own_chat_config(own_design(config, "q0f16", {}, None), {}, config)
    # mlc-llm would have the engine drop from its cache what our libraries' layers still see.
    expected["sliding_window_size"] = -1
    if name == "mistral":
        expected["model_config"]["sliding_window_size"] = -1
    if "gemma3" in name:  # it also keeps what it does not read, and what it works out again
        ours, theirs = (c["model_config"].pop("text_config") for c in (made, expected))
        assert ours.items() <= theirs.items()
        again = {"kwargs", "rope_scaling", "context_window_size", "prefill_chunk_size"}
        assert theirs.keys() - ours.keys() == again
        del expected["model_config"]["sliding_window_size"]
    assert made == expected | {"quantization": "q0f16"}


def test_a_real_models_chat_config_is_what_mlc_llm_writes(tmp_path):
    source = open_source(SMOLLM)
    vocabulary = read_vocabulary(source, source.config["vocab_size"])
    design = own_design(source.config, "q0f16", {}, vocabulary.active_size)
    made = own_chat_config(design, {}, source.read_json("generation_config.json"), source.config)
    made["tokenizer_files"] = vocabulary.write(source, tmp_path)
    assert made == case("SmolLM2-135M-Instruct")["chat_config"] | {"quantization": "q0f16"}
