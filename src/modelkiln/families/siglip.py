"""SigLIP, as a decoder's image tower: an encoder of a tile's patches, and then a projector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat

from modelkiln.errors import InputError
from modelkiln.families.config import ActivationName, Config, Count, Width
from modelkiln.families.layer import Attention, Layer, Mlp, Part, Role
from modelkiln.families.transformer import Transformer

CHANNELS = 3


@dataclass(frozen=True, kw_only=True)
class Tower(Transformer):
    """A tile's patches are its context. Each square of `merge` by `merge` becomes one token."""

    tile: int
    """The side of a tile, in pixels."""
    patch: int
    merge: int
    merging: Literal["pixel shuffle", "average"]
    width: int
    """The width of the decoder's embeddings."""
    bidirectional: bool = False
    """Whether an image's tokens see each other both ways in the decoder too."""

    @property
    def tokens(self) -> int:
        """How many of the decoder's tokens a tile takes."""
        return self.context // self.merge**2

    @property
    def patch_values(self) -> int:
        """The values of a patch, filled up with zeros to the multiple of 8 that kernels need."""
        return -(-CHANNELS * self.patch**2 // 8) * 8

    def _outer_shapes(self) -> dict[Role, tuple[int, ...]]:
        merged = self.hidden * (self.merge**2 if self.merging == "pixel shuffle" else 1)
        return {
            "patches": (self.hidden, self.patch_values),
            "positions": (self.context, self.hidden),
            "projector": (self.width, merged),
        }


class SiglipConfig(Config):
    vocab_size: Literal[0] = 0
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    num_channels: Literal[3] = 3
    image_size: Annotated[int, Field(gt=0, le=2048)] = 224
    patch_size: Count = 16
    hidden_act: ActivationName = "gelu_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    @property
    def side(self) -> int:
        """The patches along a tile's side."""
        return self.image_size // self.patch_size

    def tower(self, name: str, projector: Mapping[Role, Part], merge: int, **own: Any) -> Tower:
        """The tower whose modules are under `name` in a checkpoint."""
        heads, layer = self.num_attention_heads, f"{name}.encoder.layers.{{}}"
        if self.hidden_size % (8 * heads) or not 0 < merge <= self.side or self.side % merge:
            raise InputError("The sizes in config.json's vision_config do not fit. Check them.")
        qkv = tuple(f"{layer}.self_attn.{letter}_proj" for letter in "qkv")
        parts: dict[Role, Part] = {
            "attention_norm": Part(f"{layer}.layer_norm1", bias=True),
            "qkv": Part(f"{layer}.self_attn.qkv_proj", qkv, bias=True),
            "out": Part(f"{layer}.self_attn.out_proj", bias=True),
            "mlp_norm": Part(f"{layer}.layer_norm2", bias=True),
            "up": Part(f"{layer}.mlp.fc1", bias=True),
            "down": Part(f"{layer}.mlp.fc2", bias=True),
        }
        head_dim = self.hidden_size // heads
        attention = Attention(
            heads=heads, kv_heads=heads, head_dim=head_dim, rope=None, mask="bidirectional"
        )
        mlp = Mlp(intermediate=self.intermediate_size, activation=self.hidden_act, gated=False)
        return Tower(
            model_type="siglip",
            vocab_size=0,
            hidden=self.hidden_size,
            layers=(Layer(attention, mlp, parts),) * self.num_hidden_layers,
            context=self.side**2,
            norm="layer",
            norm_epsilon=self.layer_norm_eps,
            parts={
                "patches": Part(f"{name}.embeddings.patch_embedding", bias=True),
                "positions": Part(f"{name}.embeddings.position_embedding"),
                "final_norm": Part(f"{name}.post_layernorm", bias=True),
                **projector,
            },
            tile=self.image_size,
            patch=self.patch_size,
            merge=merge,
            **own,
        )


def read(raw: Mapping[str, Any], **defaults: int) -> SiglipConfig:
    """The `vision_config` of a config.json."""
    if not isinstance(given := raw.get("vision_config"), dict):
        raise InputError('config.json has no vision_config. Check it, or set "vision": false.')
    return SiglipConfig.read(defaults | given | {"vocab_size": 0})
