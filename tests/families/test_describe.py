import copy

import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from modelkiln import families
from modelkiln.errors import InputError
from support.models import CASES, case

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
NEOX = {"model_type": "gpt_neox", "rotary_emb_base": 500000}


def rope_of(config):
    return families.describe(config).layers[0].attention.rope


def test_gemma_2s_layers_have_the_windows_and_the_cap_that_transformers_gives_them():
    config = case("gemma2")["config"] | {"num_hidden_layers": 5}
    theirs, transformer = transformers.AutoConfig.for_model(**config), families.describe(config)
    assert [(layer.attention.window, layer.attention.cap) for layer in transformer.layers] == [
        (theirs.sliding_window if "sliding" in kind else None, theirs.attn_logit_softcapping)
        for kind in theirs.layer_types
    ]
    assert transformer.limits().context == theirs.max_position_embeddings


def test_a_llama_with_a_window_ends_where_transformers_would_stop_following_it():
    with pytest.raises(InputError, match=r"more than this model's 64: .* has a sliding_window"):
        families.describe(case("llama2")["config"] | {"sliding_window": 64}).limits(65)


@pytest.mark.parametrize("context", [128, 512])
@pytest.mark.parametrize(
    ("name", "scaling"),
    [
        ("llama3", None),
        ("phi3", None),
        ("llama2", {"type": "linear", "factor": 4.0}),
        ("qwen2", YARN),
        ("qwen2", YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}),
        ("qwen2", YARN | {"truncate": False, "beta_fast": 8}),
    ],
)
def test_each_kind_of_rope_turns_as_in_transformers(name, scaling, context):
    config = case(name)["config"] | ({"rope_scaling": scaling} if scaling else {})
    assert_turns_as_in_transformers(config, context)


def assert_turns_as_in_transformers(config, context):
    ours, theirs = rope_of(config), transformers.AutoConfig.for_model(**copy.deepcopy(config))
    angles, gain = ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]](theirs, seq_len=context)
    assert ours.table(context) == (pytest.approx(angles.tolist(), rel=1e-5), pytest.approx(gain))


@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}, "rope_scaling": YARN},
        {
            "rope_parameters": {"rope_type": "default"},
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
        {"rope_scaling": YARN, "original_max_position_embeddings": 32},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    ],
)
def test_rope_settings_count_wherever_transformers_finds_them(change):
    assert_turns_as_in_transformers(case("llama2")["config"] | change, 512)


def test_deepseeks_attn_factor_takes_yarns_gain_back_to_1():
    plain = case("qwen3")["config"] | {"rope_scaling": YARN}
    config = plain | {"rope_scaling": YARN | {"attn_factor": 0.8782488562869419}}
    angles, gain = rope_of(plain).table(512)
    assert gain == pytest.approx(1.1386294)
    assert rope_of(config).table(512) == (angles, pytest.approx(1, abs=1e-12))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "qwen3_moe",
            {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0},
        ),
        ("qwen3", {"qk_layernorm": True}),
        ("gemma3_text", {"use_qk_norm": True}),
        ("qwen2", {"attention_bias": True, "qkv_bias": True, "dual_chunk_attention_config": {}}),
    ],
)
def test_a_key_that_says_what_its_family_always_does_changes_nothing(name, keys):
    config = case(name)["config"]
    assert families.describe(config | keys) == families.describe(config)
    assert families.warning(config | keys) is None


def test_dual_chunk_attention_ends_the_context_where_it_stops_being_plain():
    chunks = {"chunk_size": 256, "local_size": 8, "original_max_position_embeddings": 128}
    transformer = families.describe(
        case("qwen2")["config"] | {"dual_chunk_attention_config": chunks}
    )
    assert transformer.limits().context == 128
    with pytest.raises(InputError, match="more than this model's 128: dual chunk attention"):
        transformer.limits(129)


def test_dynamic_rope_ends_the_context_where_it_stops_being_plain():
    config = case("llama2")["config"] | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
    with pytest.raises(InputError, match="more than this model's 512: dynamic rope"):
        families.describe(config).limits(513)


@pytest.mark.parametrize("name", CASES)
def test_every_key_that_transformers_writes_is_known_and_a_strange_one_is_warned_of(name):
    config = case(name)["config"]
    saved = transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_diff_dict()
    ours, theirs = families.describe(config), families.describe(saved)
    assert ours.params() == theirs.params()
    for one, other in zip(ours.layers, theirs.layers, strict=True):
        ropes = [a.rope and a.rope.table(512) for a in (one.attention, other.attention)]
        assert (one.attention.window, one.mlp, ropes[0]) == (
            other.attention.window,
            other.mlp,
            ropes[1],
        )
    assert families.warning(saved | {"switched_off": False}) is None
    saved.get("text_config", saved)["my_gain"] = 2
    assert "here: my_gain." in families.warning(saved)


def test_configs_of_transformers_4_and_5_describe_the_same_model():
    old = case("llama3")["config"]
    scaling = dict(old["rope_scaling"])
    new = {k: v for k, v in old.items() if k not in ("rope_theta", "rope_scaling", "torch_dtype")}
    new |= {"dtype": "bfloat16", "rope_parameters": scaling | {"rope_theta": 500000.0}}
    assert families.describe(new) == families.describe(old)
    scaling["type"] = scaling.pop("rope_type")
    assert rope_of(old | {"rope_scaling": scaling}).table(512) == rope_of(old).table(512)
    neox = {k: v for k, v in case("gpt_neox")["config"].items() if not k.startswith("rotary")}
    parameters = {"rope_type": "default", "rope_theta": 5.0, "partial_rotary_factor": 0.5}
    rope = rope_of(neox | {"rope_parameters": parameters})
    assert (rope.theta, rope.dim) == (5.0, 32)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": None}, "hidden_size: Input should be"),
        ({"rope_theta": None}, "rope_theta: Input should be"),
        ({"rope_theta": float("inf")}, "rope_theta: Input should be a finite number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers: Input should be less than or equal"),
        ({"head_dim": 10**9}, "head_dim: Input should be less than or equal"),
        ({"vocab_size": 10**12}, "vocab_size: Input should be less than or equal"),
        (
            {"model_type": "gpt2", "rope_scaling": None, "num_hidden_layers": 10**9},
            "n_layer: Input should be less than or equal",
        ),
        (NEOX | {"rotary_pct": 1e9}, "factor: Input should be less than or"),
        ({"num_attention_heads": 512, "head_dim": None}, "more than hidden_size"),
        ({"num_key_value_heads": 3}, "no multiple"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_scaling": {"type": "mrope"}}, "rope type 'mrope'"),
        ({"rope_scaling": {"factor": 8.0}}, "default rope the setting factor"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "yarn rope the setting mscale"),
        ({"rope_scaling": YARN | {"mscale": "a", "mscale_all_dim": 1}}, "must be numbers"),
        ({"rope_scaling": YARN | {"attn_factor": "a"}}, "must be numbers"),
        ({"rope_scaling": YARN | {"attn_factor": 0}}, "attn_factor of 0 or less"),
        ({"rope_scaling": YARN | {"attn_factor": 0.5, "attention_factor": 0.5}}, "makes it 0.569"),
        ({"use_qk_norm": True}, "use_qk_norm True, which changes the arithmetic"),
        ({"model_type": "qwen3", "qkv_bias": True}, "qkv_bias True"),
        ({"rope_scaling": {"type": "dynamic", "alpha": 9}}, "dynamic rope the setting alpha"),
        ({"rope_parameters": {"full_attention": YARN}}, r"each layer type \(full_attention\)"),
        ({"rope_parameters": YARN}, "rope_scaling beside rope_parameters"),
        ({"rope_parameters": {"rope_theta": 5.0}}, "disagree on rope_theta"),
        ({"rotary_emb_base": 5}, "has rotary_emb_base, and transformers reads rope_theta"),
        ({"rotary_pct": 0.5}, "has rotary_pct, and transformers reads partial_rotary_factor"),
        ({"model_type": "gpt_neox"}, "has rope_theta, and transformers reads rotary_emb_base"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ({"rope_interleaved": True}, "rope_interleaved True, which changes the arithmetic"),
        ({"logit_scale": 0.5, "clip_qkv": 8}, "logit_scale 0.5, clip_qkv 8, which changes"),
        ({"is_causal": False}, "is_causal False"),
        ({"layer_types": ["linear_attention"]}, "layer_types"),
        ({"model_type": "qwen2", "mlp_bias": True}, "mlp_bias True"),
        (NEOX | {"attention_bias": False}, "attention_bias"),
        ({"rope_scaling": {"type": "llama3"}}, "incomplete llama3"),
        ({"attention_bias": True}, "biases"),
        ({"model_type": "mixtral"}, "KILN_MLC_PYTHON"),
        ({"model_type": "mamba"}, "which neither modelkiln nor mlc-llm builds"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        families.describe(case("llama3")["config"] | change)
