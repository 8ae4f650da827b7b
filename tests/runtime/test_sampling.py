"""The sampler, against the scores that transformers' `generate` draws from."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from modelkiln.errors import InputError
from modelkiln.manifest.sampling import Sampling, unapplied
from modelkiln.runtime.engine.sampling import Sampler

TRANSFORMERS_DEFAULTS = Sampling(do_sample=False, top_k=50)
END, PROMPT = 2, [5, 7, 9, 5, 7, 3]
VALUES = {
    "temperature": 0.6,
    "top_k": 7,
    "top_p": 0.7,
    "min_p": 0.1,
    "typical_p": 0.5,
    "top_h": 0.6,
    "epsilon_cutoff": 0.03,
    "eta_cutoff": 0.05,
    "repetition_penalty": 1.7,
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 4,
    "min_length": 8,
    "exponential_decay_length_penalty": (2, 1.3),
    "suppress_tokens": [4, 11, 999],
    "begin_suppress_tokens": list(range(10, 100)),
    "bad_words_ids": [[END], [6], *([3, n] for n in range(10, 60))],
    "sequence_bias": [[[8], 4.0], [[7, 3, 12], 5.0], [[8, 8], -3.0]],
}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    sizes = {"vocab_size": 120, "hidden_size": 16, "intermediate_size": 16, "eos_token_id": END}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.4}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes))


def generation_configs():
    draw = random.Random(0)
    yield from ({}, {"do_sample": True}, {"do_sample": False, "repetition_penalty": 3.0})
    for key, value in VALUES.items():
        yield {"do_sample": True, "top_k": 0, key: value}
    for _ in range(25):
        yield {"do_sample": True, **dict(draw.sample(sorted(VALUES.items()), 7))}


def test_every_parameter_alone_and_with_others_gives_the_probabilities_of_transformers(network):
    ours_alone = {"do_sample", "max_new_tokens", "presence_penalty", "frequency_penalty"}
    assert VALUES.keys() == Sampling.model_fields.keys() - ours_alone
    for config in generation_configs():
        asked = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
        made = network.generate(
            torch.tensor([PROMPT]), GenerationConfig(**config, **asked, max_new_tokens=10)
        )
        how = Sampling.read(config, "a config").over(TRANSFORMERS_DEFAULTS)
        sampler, tokens = Sampler(how, PROMPT, [END]), made.sequences[0, len(PROMPT) :].tolist()
        for logits, scores, token in zip(made.logits, made.scores, tokens, strict=True):
            ids, probs = sampler.candidates(logits[0].numpy())
            theirs = scores[0].softmax(0) if config.get("do_sample") else np.arange(120) == token
            ours = np.bincount(ids, probs, minlength=120)
            np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=str(config))
            sampler.accept(token)


def test_tokens_are_drawn_with_their_probabilities():
    sampler = Sampler(Sampling(top_p=0.8), seed=0)
    picks = [sampler.sample(np.log(np.float32([1, 4, 2, 3]))) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(picks) / 2000, [0, 4 / 9, 2 / 9, 3 / 9], rtol=0.15)


@pytest.mark.parametrize(
    ("how", "expected"),
    [({"presence_penalty": 1}, [0, 1, 0, 0, 0]), ({"frequency_penalty": 1}, [0, 1, 0, 2, 1])],
)
def test_a_penalty_is_for_having_come_in_the_answer_or_for_each_time(how, expected):
    sampler = Sampler(Sampling(temperature=0, **how), prompt=[0])
    assert [sampler.sample(np.float32([2, 1.5, 0.7])) for _ in range(5)] == expected


@pytest.mark.parametrize(
    "how",
    [
        {"top_p": 0},
        {"suppress_tokens": [10**30], "sequence_bias": [([10**30], 1.0)], "top_k": 1},
        {"top_k": 10**30, "min_p": 1},
        {"temperature": 2e-5, "typical_p": 1e-300, "top_h": 1e-300},
        {"exponential_decay_length_penalty": (0, 1e300), "no_repeat_ngram_size": 64},
        {"sequence_bias": [([1], 1e30)], "repetition_penalty": 0.01, "min_new_tokens": 0},
    ],
)
def test_the_ends_of_the_ranges_leave_the_likeliest_token(how):
    sampler = Sampler(Sampling(**how), [0], [1], seed=0)
    assert [sampler.sample(np.float32([-3e4, 50, 0])) for _ in range(5)] == [1] * 5


def test_forbidding_every_token_is_refused():
    with pytest.raises(InputError, match="forbid every token"):
        Sampler(Sampling(suppress_tokens=[0, 1])).sample(np.float32([1, 2]))


def test_a_temperature_turns_sampling_on_and_a_penalty_does_not():
    def samples(**how):
        return Sampling(**how).over(TRANSFORMERS_DEFAULTS).do_sample

    assert (samples(temperature=0.7), samples(top_k=3)) == (True, True)
    assert (samples(repetition_penalty=2), samples(do_sample=False, top_k=3)) == (False, False)


def test_what_a_config_has_wrong_or_beyond_sampling_is_named():
    assert unapplied({"num_beams": 4, "guidance_scale": 1.0, "top_k": 3}) == ["num_beams"]
    with pytest.raises(InputError, match="a config: top_p: Input should be less"):
        Sampling.read({"top_p": 2}, "a config")
