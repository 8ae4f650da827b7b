"""GPT-2: learned positions, layer norms, and matrices stored transposed."""

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat, model_validator

from modelkiln.families.config import ActivationName, Config, Count, Positions, Width
from modelkiln.families.layer import Attention, Layer, Mlp, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1
_OTHER_NAMES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
"""The aliases of GPT-2's keys, which transformers prefers to its own names."""


class Gpt2Config(Config):
    n_embd: Width
    n_layer: Count
    n_head: Count
    n_positions: Positions = 1024
    n_inner: Width | None = None
    layer_norm_epsilon: PositiveFloat = 1e-5
    activation_function: ActivationName = "gelu_tanh"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    ALSO_READ = ("n_ctx", "reorder_and_upcast_attn", *_OTHER_NAMES)

    @model_validator(mode="before")
    @classmethod
    def _own_names(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {own: raw[other] for other, own in _OTHER_NAMES.items() if other in raw}


CONFIG = Gpt2Config


def _part(name: str, *, bias: bool = True, transposed: bool = False) -> Part:
    return Part(f"transformer.{name}", (name,), bias=bias, transposed=transposed)


LAYER_PARTS: dict[Role, Part] = {
    "attention_norm": _part("h.{}.ln_1"),
    "qkv": _part("h.{}.attn.c_attn", transposed=True),
    "out": _part("h.{}.attn.c_proj", transposed=True),
    "mlp_norm": _part("h.{}.ln_2"),
    "up": _part("h.{}.mlp.c_fc", transposed=True),
    "down": _part("h.{}.mlp.c_proj", transposed=True),
}


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    inner, head_dim = config.n_inner or 4 * config.n_embd, config.n_embd // config.n_head
    attention = Attention(
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        rope=None,
        scale=None if config.scale_attn_weights else 1.0,
        scale_by_layer=config.scale_attn_by_inverse_layer_idx,
    )
    mlp = Mlp(intermediate=inner, activation=config.activation_function, gated=False)
    return Transformer(
        model_type="gpt2",
        vocab_size=config.vocab_size,
        hidden=config.n_embd,
        layers=(Layer(attention, mlp, LAYER_PARTS),) * config.n_layer,
        context=config.n_positions,
        context_cap="it has learned no later positions",
        norm="layer",
        norm_epsilon=config.layer_norm_epsilon,
        parts={
            "embed": _part("wte", bias=False),
            "positions": _part("wpe", bias=False),
            "final_norm": _part("ln_f"),
            "head": Part("lm_head", ("wte",) if config.tie_word_embeddings else ()),
        },
        mlc_config={
            **config.pick(
                "vocab_size n_embd n_layer n_head layer_norm_epsilon "
                "scale_attn_by_inverse_layer_idx"
            ),
            "n_inner": inner,
            "head_dim": head_dim,
        },
    )
