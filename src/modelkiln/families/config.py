"""The keys of config.json that several families share, as transformers 4 and 5 write them."""

from collections.abc import Callable, Mapping
from itertools import cycle, islice
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    model_validator,
)
from typing_extensions import Self

from modelkiln.errors import InputError
from modelkiln.families import config_keys
from modelkiln.families.layer import Activation, Attention, Layer, Mlp
from modelkiln.families.rope import Rope
from modelkiln.families.rope_settings import OLD_NAMES, one_spelling

_DERIVED = ("head_dim", "num_key_value_heads", "hidden_activation")
"""The keys for which null asks for the default. Elsewhere a guess would be silently wrong."""
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")


def _activation(name: object) -> object:
    return "gelu_tanh" if name in _TANH_GELUS else "silu" if name == "swish" else name


ActivationName = Annotated[Activation, BeforeValidator(_activation)]
# Each limit is several times the largest published model's, and describing one costs no memory.
Count = Annotated[int, Field(gt=0, le=1024)]
"""A number of layers or heads."""
HeadWidth = Annotated[int, Field(gt=0, le=4096)]
Width = Annotated[int, Field(gt=0, le=2**19)]
Taps = Annotated[int, Field(gt=0, le=32)]
"""The tokens that a short convolution reads."""
Share = Annotated[float, Field(gt=0, le=1)]
Positions = Annotated[int, Field(gt=0, lt=2**31)]


def text_config(raw: Mapping[str, Any], *, tied: bool) -> dict[str, Any]:
    """The `text_config` of a model with towers. `tied` holds where neither part says."""
    if not isinstance(inner := raw.get("text_config"), dict):
        raise InputError(
            f"config.json is a {raw['model_type']}'s, and has no text_config. Check it."
        )
    tied = raw.get("tie_word_embeddings", inner.get("tie_word_embeddings", tied))
    return inner | {"tie_word_embeddings": tied}


class Config(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    vocab_size: Annotated[int, Field(gt=0, le=2**22)]

    ALSO_READ: ClassVar[tuple[str, ...]] = ()
    """The keys of config.json that the family accounts for without a field."""

    @classmethod
    def known_keys(cls) -> set[str]:
        return {*cls.model_fields, *cls.ALSO_READ}

    @classmethod
    def text_part(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        """The text model's part of config.json: all of it, unless the model also takes images."""
        return raw

    @classmethod
    def read_by_layer_type(
        cls, raw: Mapping[str, Any], ropes: Mapping[str, Any]
    ) -> dict[str, Self]:
        """The config that each layer type sees, where each has its rope. `ropes` is the default."""
        given = raw.get("rope_parameters") or ropes
        if not isinstance(given, dict) or given.keys() != ropes.keys():
            raise InputError(
                f"This family's rope_parameters must be under {' and '.join(ropes)}. Check "
                "config.json."
            )
        return {kind: cls.read({**raw, "rope_parameters": rope}) for kind, rope in given.items()}

    @classmethod
    def read(cls, raw: Mapping[str, Any]) -> Self:
        config_keys.refuse_unapplied(raw, cls.known_keys())
        given = {k: value for k, value in raw.items() if value is not None or k not in _DERIVED}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = (
                ": ".join([*map(str, e["loc"]), e["msg"].removeprefix("Value error, ")])
                for e in error.errors()
            )
            raise InputError(f"config.json is unusable. {'; '.join(problems)}. Check it.") from None

    def pick(self, keys: str) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys.split()}


class RotaryConfig(Config):
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count = 0
    head_dim: HeadWidth = 0
    max_position_embeddings: Positions = 2048
    hidden_act: ActivationName = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: dict[str, Any] = {}
    partial_rotary_factor: Share = 1.0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    dynamic_rope: bool = False
    """Whether rope is dynamic: plain up to max_position_embeddings, and changing past that."""

    TURNS_PART: ClassVar[bool] = False
    READS_OLD_NAMES: ClassVar[bool] = False
    """Whether transformers reads rotary_emb_base and rotary_pct, in place of their new names."""
    ALSO_READ: ClassVar[tuple[str, ...]] = (
        "rope_parameters",
        "rotary_emb_base",
        "rotary_pct",
        "original_max_position_embeddings",
    )

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, raw: dict[str, Any]) -> dict[str, Any]:
        unread = {key if cls.READS_OLD_NAMES else old: key for key, old in OLD_NAMES.items()}
        try:
            rope = one_spelling({key: value for key, value in raw.items() if key not in unread})
        except TypeError:
            raise ValueError("its rope settings must be numbers") from None
        for name, key in unread.items():
            if raw.get(name) not in (None, rope.get(key, cls.model_fields[key].default)):
                read = OLD_NAMES[key] if cls.READS_OLD_NAMES else key
                raise ValueError(f"it has {name}, and transformers reads {read} for this family")
        dynamic = rope["rope_scaling"].get("rope_type") == "dynamic"
        return raw | rope | {"dynamic_rope": dynamic} | ({"rope_scaling": {}} if dynamic else {})

    @model_validator(mode="after")
    def _derive(self) -> Self:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.rope_scaling.get("rope_type") == "proportional":
            self.rope_scaling = self.rope_scaling | {"share": self.partial_rotary_factor}
            self.partial_rotary_factor = 1.0
        if self.partial_rotary_factor != 1 and not self.TURNS_PART:
            raise ValueError("this family turns whole heads, so partial_rotary_factor must be 1")
        if not self.head_dim:
            raise ValueError("num_attention_heads is more than hidden_size")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have an entry for each of num_hidden_layers")
        return self

    def attention(self, *, turns: bool = True, **more: Any) -> Attention:
        rotary = int(self.head_dim * self.partial_rotary_factor)
        return Attention(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rope=Rope(self.rope_theta, rotary, self.rope_scaling) if turns else None,
            **more,
        )

    def windows(self, window: int | None, slides: Callable[[int], object]) -> list[int | None]:
        """Each layer's sliding window. Without layer_types, `slides` says which have one."""
        if self.layer_types:
            return [window if kind == "sliding_attention" else None for kind in self.layer_types]
        return [window if slides(number) else None for number in range(self.num_hidden_layers)]

    def mlp(self, *, gated: bool = True) -> Mlp:
        return Mlp(intermediate=self.intermediate_size, activation=self.hidden_act, gated=gated)

    def sizes(self, *pattern: Layer, **replaced: Any) -> dict[str, Any]:
        """The fields of a Transformer that these keys give, whose layers repeat `pattern`."""
        layers = tuple(islice(cycle(pattern), self.num_hidden_layers))
        cap = "dynamic rope is not implemented past it" if self.dynamic_rope else None
        return {
            "vocab_size": self.vocab_size,
            "hidden": self.hidden_size,
            "layers": layers,
            "context": self.max_position_embeddings,
            "context_cap": cap,
            "norm_epsilon": self.rms_norm_eps,
        } | replaced

    def mlc_config(self, more: str = "") -> dict[str, Any]:
        shared = "hidden_size intermediate_size num_attention_heads num_hidden_layers vocab_size"
        return self.pick(f"{shared} head_dim {more}")
