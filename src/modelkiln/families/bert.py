"""BERT, RoBERTa and XLM-RoBERTa: encoders, as embedders or as cross-encoders with one score."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat

from modelkiln.errors import InputError
from modelkiln.families.config import ActivationName, Config, Count, Positions, Width
from modelkiln.families.layer import Attention, Layer, Mlp, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1


class BertConfig(Config):
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Positions = 512
    type_vocab_size: Count = 2
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    pad_token_id: NonNegativeInt | None = 1
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    architectures: list[str] | None = None
    id2label: dict[str, Any] | None = None

    ALSO_READ = (
        "directionality",
        "finetuning_task",
        "pooler_fc_size",
        "pooler_num_attention_heads",
        "pooler_num_fc_layers",
        "pooler_size_per_head",
        "pooler_type",
        "sbert_ce_default_activation_function",
        "sentence_transformers",
        "tie_word_embeddings",
    )


CONFIG = BertConfig
_LAYER = "encoder.layer.{}"
_QKV = tuple(f"{_LAYER}.attention.self.{name}" for name in ("query", "key", "value"))
LAYER_PARTS: dict[Role, Part] = {
    "qkv": Part(f"{_LAYER}.attention.self.qkv", _QKV, bias=True),
    "out": Part(f"{_LAYER}.attention.output.dense", bias=True),
    "attention_norm": Part(f"{_LAYER}.attention.output.LayerNorm", bias=True),
    "up": Part(f"{_LAYER}.intermediate.dense", bias=True),
    "down": Part(f"{_LAYER}.output.dense", bias=True),
    "mlp_norm": Part(f"{_LAYER}.output.LayerNorm", bias=True),
}
_EMBEDDINGS: dict[Role, Part] = {
    "embed": Part("embeddings.word_embeddings"),
    "positions": Part("embeddings.position_embeddings"),
    "token_types": Part("embeddings.token_type_embeddings"),
    "embed_norm": Part("embeddings.LayerNorm", bias=True),
}


def _scoring_head(config: BertConfig, *, is_bert: bool) -> dict[Role, Part]:
    """The two matrices from the first token's state to a score, if the model has them."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return {}
    if (labels := len(config.id2label) if config.id2label else 2) != 1:
        raise InputError(
            f"config.json is that of a classifier with {labels} labels, and a reranker gives one "
            "score. Choose a cross-encoder with one label."
        )
    names = (
        ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    )
    return {"pooler": Part(names[0], bias=True), "classifier": Part(names[1], bias=True)}


def describe(raw: Mapping[str, Any]) -> Transformer:
    config, is_bert = CONFIG.read(raw), raw["model_type"] == "bert"
    heads, offset = config.num_attention_heads, 0 if is_bert else (config.pad_token_id or 0) + 1
    if config.hidden_size % heads or offset >= config.max_position_embeddings:
        raise InputError("The sizes in config.json do not fit together. Check it.")
    head_dim, head = config.hidden_size // heads, _scoring_head(config, is_bert=is_bert)
    attention = Attention(
        heads=heads, kv_heads=heads, head_dim=head_dim, rope=None, mask="bidirectional"
    )
    mlp = Mlp(intermediate=config.intermediate_size, activation=config.hidden_act, gated=False)
    sizes = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    return Transformer(
        model_type=raw["model_type"],
        task="rerank" if head else "embedding",
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        layers=(Layer(attention, mlp, LAYER_PARTS, post_norm=True),) * config.num_hidden_layers,
        context=config.max_position_embeddings - offset,
        context_cap="it has learned no later positions",
        position_offset=offset,
        token_types=config.type_vocab_size,
        norm="layer",
        norm_epsilon=config.layer_norm_eps,
        parts=_EMBEDDINGS | head,
        mlc_config={
            **config.pick(f"{sizes} layer_norm_eps type_vocab_size"),
            "hidden_act": raw.get("hidden_act", "gelu"),
            "head_dim": head_dim,
            "position_offset": offset,
        },
        left_out=("pooler", "cls", "lm_head"),
    )
