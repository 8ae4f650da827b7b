"""Qwen3-MoE: a Qwen3 in which a router sends each token to a few of many small MLPs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from modelkiln.families import llama, qwen3
from modelkiln.families.config import Count, HeadWidth, Width
from modelkiln.families.layer import Experts, Layer, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1
_MLP = f"{llama.LAYER}.mlp"


def _experts(name: str, *sources: str) -> Part:
    each = tuple(f"{_MLP}.experts.{{expert}}.{source}" for source in sources)
    return Part(f"{_MLP}.moe_{name}", each, fused=f"{_MLP}.experts.{name}")


EXPERT_PARTS: dict[Role, Part] = {
    "router": Part(f"{_MLP}.gate"),
    "up": _experts("gate_up_proj", "gate_proj", "up_proj"),
    "down": _experts("down_proj", "down_proj"),
}


class Qwen3MoeConfig(qwen3.Qwen3Config):
    head_dim: HeadWidth = 0
    moe_intermediate_size: Width = 768
    num_experts: Annotated[int, Field(gt=0, le=256)] = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    """With more than 256 experts, mlc-llm would quantize the router."""
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    ALSO_READ = (*qwen3.Qwen3Config.ALSO_READ, "num_local_experts", "router_aux_loss_coef")


CONFIG = Qwen3MoeConfig


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    experts = Experts(
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        renormalized=config.norm_topk_prob,
    )
    window = config.sliding_window if config.use_sliding_window else None
    dense = Layer(config.attention(window=window), config.mlp(), config.parts())
    mlp = replace(dense.mlp, intermediate=config.moe_intermediate_size, experts=experts)
    sparse = Layer(dense.attention, mlp, {**dense.parts, **EXPERT_PARTS})
    step, mlp_only = config.decoder_sparse_step, config.mlp_only_layers or ()
    layers = [
        dense if (n + 1) % step or n in mlp_only else sparse
        for n in range(config.num_hidden_layers)
    ]
    return Transformer(
        model_type="qwen3_moe",
        **config.sizes(*layers),
        parts=llama.with_head(tied=config.tie_word_embeddings),
        mlc_config=config.mlc_config(
            "moe_intermediate_size num_experts num_experts_per_tok norm_topk_prob "
            "decoder_sparse_step"
        ),
        default_chunk=qwen3.DEFAULT_CHUNK,
        only_ours="Qwen3-MoE with dense layers" if dense in layers else None,
    )
