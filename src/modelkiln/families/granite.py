"""Granite 3.x, and Granite 4.0 with attention in every layer: a Llama with four multipliers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, field_validator, model_validator
from typing_extensions import Self

from modelkiln.errors import InputError
from modelkiln.families import llama
from modelkiln.families.config import RotaryConfig, Width
from modelkiln.families.layer import Layer, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1
_HEADROOM = 16
"""At a text's first token, granite-4.0-350m's MLP reaches 100,000, and float16 ends at 65,504."""
_MULTIPLIERS = "embedding_multiplier attention_multiplier residual_multiplier logits_scaling"
_MAMBA_KEYS = """
    mamba_chunk_size mamba_conv_bias mamba_d_conv mamba_d_head mamba_d_state mamba_expand
    mamba_n_groups mamba_n_heads mamba_proj_bias time_step_limit time_step_max time_step_min
"""
_INSTEAD = "Use a Granite with attention in every layer and no experts, such as granite-4.0-350m."


class GraniteConfig(RotaryConfig):
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    """The divisor of the logits."""

    LAYER_PARTS: ClassVar[dict[Role, Part]] = llama.LAYER_PARTS

    @field_validator("layer_types")
    @classmethod
    def _no_windows(cls, kinds: list[str] | None) -> list[str] | None:
        if "sliding_attention" in (kinds or ()):
            raise ValueError("this family has no sliding_attention")
        return kinds

    @property
    def has_rope(self) -> bool:
        return True


class GraniteMoeHybridConfig(GraniteConfig):
    """Granite 4.0's config. A layer without experts has only the MLP that they would share."""

    shared_intermediate_size: Width = 1024
    num_local_experts: NonNegativeInt = 8
    position_embedding_type: Literal["rope", "nope"] | None = None
    normalization_function: Literal["rmsnorm"] = "rmsnorm"

    LAYER_PARTS = llama.LAYER_PARTS | {
        "up": Part(f"{llama.LAYER}.shared_mlp.input_linear"),
        "down": Part(f"{llama.LAYER}.shared_mlp.output_linear"),
    }
    ALSO_READ = (
        *RotaryConfig.ALSO_READ,
        *_MAMBA_KEYS.split(),
        "init_method",
        "num_experts_per_tok",
        "router_aux_loss_coef",
    )

    @field_validator("layer_types", mode="before")
    @classmethod
    def _attention_only(cls, kinds: object) -> object:
        """Refuse Mamba layers, and read the name that transformers 4 has for full attention."""
        if not isinstance(kinds, list):
            return kinds
        if mamba := sum(kind in ("mamba", "linear_attention") for kind in kinds):
            raise InputError(
                f"config.json makes {mamba} of its {len(kinds)} layer_types Mamba layers, which "
                f"modelkiln does not build. {_INSTEAD}"
            )
        return ["full_attention" if kind == "attention" else kind for kind in kinds]

    @model_validator(mode="after")
    def _dense(self) -> Self:
        if not self.layer_types:
            raise InputError(
                "config.json has no layer_types, so all its layers are Mamba layers, which "
                f"modelkiln does not build. {_INSTEAD}"
            )
        if self.num_local_experts:
            raise InputError(
                f"This Granite has {self.num_local_experts} experts a layer (num_local_experts), "
                f"which modelkiln does not build. {_INSTEAD}"
            )
        self.intermediate_size = self.shared_intermediate_size
        return self

    @property
    def has_rope(self) -> bool:
        return self.position_embedding_type == "rope"


CONFIG = GraniteMoeHybridConfig


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = (GraniteConfig if raw["model_type"] == "granite" else CONFIG).read(raw)
    layer = Layer(
        config.attention(turns=config.has_rope, scale=config.attention_multiplier),
        replace(config.mlp(), headroom=_HEADROOM),
        config.LAYER_PARTS,
        residual_scale=config.residual_multiplier,
    )
    return Transformer(
        model_type=raw["model_type"],
        **config.sizes(layer),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
        parts=llama.outer_parts(tied=config.tie_word_embeddings),
        mlc_config=config.mlc_config(
            f"rms_norm_eps num_key_value_heads tie_word_embeddings {_MULTIPLIERS}"
        ),
        default_chunk=2048,
        only_ours="Granite",
    )
