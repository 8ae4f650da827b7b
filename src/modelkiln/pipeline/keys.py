"""Every key under which something is stored. A key covers what decides the bytes, and no more.

A change to what a released request gives here rebuilds every store that holds it. So each key lists
its fields, and a new field may enter only where it differs from what was assumed without it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from modelkiln._util.text import digest
from modelkiln.families.layer import GatedDelta, Layer, Mixer, Part, ShortConv
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.builds import AdapterSpec
from modelkiln.reference import texts
from modelkiln.targets import Target

if TYPE_CHECKING:  # the Models page needs only `request`
    from modelkiln.weights.design import Design

_TRANSFORMER = """
    model_type vocab_size hidden context context_cap norm norm_epsilon embedding_scale logit_cap
    mlc_config
"""
_ATTENTION = "heads kv_heads head_dim scale_by_layer"
_LATER_ATTENTION = "cap gate value_norm keys_from query_growth"
_SHORT_CONV = "width taps"
_GATED_DELTA = "key_heads heads key_dim value_dim taps"
_MLP = "intermediate activation gated"
_EXPERTS = "count chosen renormalized"
_TOWER = "tile patch merge merging width bidirectional"
_ROPE = "theta dim scaling"
_PART = "name sources bias transposed by_head plus_one wide"
_IF_GIVEN = {
    "adapter",
    "license",
    "force_conv_template",
    "system_message",
    "thinking",
    "matryoshka",
}
_PROVENANCE = ("_name_or_path", "transformers_version")


def build(
    spec: BuildSpec,
    *,
    commit: str,
    weights: str,
    config_revision: int,
    template_from: str | None,
    processor_template: Mapping[str, Any],
    compilers: Mapping[Target, list[object]],
    revisions: Mapping[str, int],
    draft: str | None = None,
    adapters: Mapping[str, str] | None = None,
    pooled: bool = False,
    vision: object = None,
) -> str:
    """A version's key. `processor_template` is chat_template.json, which `commit` may leave out.

    The keys of any `adapters` make a second part of it, so that `base_of` can take them off.
    """
    later = {
        "sampling": spec.sampling and spec.sampling.given(),
        "processor_template": processor_template,
        "draft": draft,
        "lora": bool(adapters),
        "pooled": pooled,
        "vision": vision,
    }
    base = digest(
        {
            "source": [spec.model_id, spec.model, commit],
            "weights": weights,
            "config": config_revision,
            "template": [spec.conv_template, template_from],
            "limits": [spec.overrides.given(), spec.compat_hash],
            "libraries": {str(target): identity for target, identity in compilers.items()},
            **spec.model_dump(include=_IF_GIVEN, exclude_defaults=True),
            **{name: value for name, value in later.items() if value},
            **_if_any(revisions),
        }
    )
    return f"{base}-{digest(adapters)}" if adapters else base


def base_of(key: str) -> str:
    """What the keys of versions that differ only in their adapters have in common."""
    return key.partition("-")[0]


def adapter(spec: AdapterSpec, commit: str, revision: int) -> str:
    """An adapter's key, among those of one base."""
    return digest([spec.source, commit, spec.system_message, spec.license, revision])


def weights(commit: str, quantization: str, converter: str, method: str | None) -> str:
    """The key of weights. `method` is the method's own key, which plain rounding lacks."""
    return digest([commit, quantization, converter, method and digest([1, method])])


def library(
    compiler: list[object], target: Target, shape: object, overrides: Mapping[str, int]
) -> str:
    """A library's key. It leaves out the weights, so that fine-tunes share their libraries."""
    return digest([compiler, str(target), shape, overrides])


def with_bits(library_key: str, bits: Mapping[str, int] | None) -> str:
    """A library's key with the widths that q4f16_mix chose, which only its weights can tell."""
    return digest([library_key, sorted(bits.items())]) if bits else library_key


def shape_of_design(design: "Design", revisions: Mapping[str, int]) -> object:
    """What a library's key holds of a design: the first layer, and each that differs from it."""
    transformer = design.transformer
    first, *others = (_layer(layer, design) for layer in transformer.layers)
    differing = {str(number): other for number, other in enumerate(others, 1) if other != first}
    return {
        "decoder": {
            **_pick(transformer, _TRANSFORMER),
            "optional_prefix": "transformer." if transformer.model_type == "gpt2" else "",
            "layers": len(transformer.layers),
            **_unless_1(transformer, "logit_scale"),
            **first,
            **differing,
        },
        "quantization": design.quantization,
        "limits": _pick(design.limits, "context prefill_chunk"),
        "active_vocab_size": design.active_vocab_size,
        **({"lora": True} if design.lora else {}),
        **_of_other_kinds(design),
        **_if_any(revisions),
    }


def _of_other_kinds(design: "Design") -> dict[str, object]:
    """What only some kinds of model have."""
    found = {
        "task": design.transformer.task != "chat" and design.transformer.task,
        **_pick(design.transformer, "position_offset token_types per_layer_width"),
        "pooling": design.pooling and _pick(design.pooling, "modes normalize"),
        "tower": design.tower
        and [shape_of_design(design.of_tower, {}), _pick(design.tower, _TOWER)],
    }
    return {name: value for name, value in found.items() if value}


def _mixer(mixer: Mixer, design: "Design") -> dict[str, object]:
    if isinstance(mixer, ShortConv):
        return {"short_conv": _pick(mixer, _SHORT_CONV)}
    if isinstance(mixer, GatedDelta):
        return {"gated_delta": _pick(mixer, _GATED_DELTA)}
    later = {
        "window": design.window(mixer),
        "mask": mixer.mask != "causal" and mixer.mask,
        **_pick(mixer, _LATER_ATTENTION),
    }
    return {
        **{
            name: value for name, value in later.items() if value is not None and value is not False
        },
        **_pick(mixer, _ATTENTION),
        "attention_scale": mixer.scale,
        "rope": mixer.rope and _pick(mixer.rope, _ROPE),
    }


def _part(part: Part) -> dict[str, object]:
    return _pick(part, _PART) | (_pick(part, "is_tensor") if part.is_tensor else {})


def _layer(layer: Layer, design: "Design") -> dict[str, object]:
    experts, outer = layer.mlp.experts, design.transformer.parts
    later = {"post_norm": layer.post_norm, "experts": experts and _pick(experts, _EXPERTS)}
    return {
        **{name: value for name, value in later.items() if value},
        **_mixer(layer.mixer, design),
        **_pick(layer.mlp, _MLP),
        "parallel_residual": layer.parallel_residual,
        **_unless_1(layer, "residual_scale"),
        **_unless_1(layer.mlp, "headroom"),
        "parts": {role: _part(part) for role, part in {**outer, **layer.parts}.items()},
    }


def shape_of_config(config: Mapping[str, Any], quantization: str, active_size: int) -> object:
    """What a library's key holds of a model that no family describes: nearly all of its config."""
    return [{k: v for k, v in config.items() if k not in _PROVENANCE}, quantization, active_size]


def request(spec: BuildSpec) -> str:
    """A digest of what the manifest asks for under a name. A change to it rebuilds nothing."""
    return digest(spec.model_dump(mode="json", exclude_defaults=True))


def limits(spec: BuildSpec) -> str:
    """The quality limits under which a build was stopped, and what it was judged on."""
    text = {"text": texts.evaluation(spec.evaluation_text).sha256} if spec.evaluation_text else {}
    return digest(spec.quality.of_figures() | text)


def _if_any(revisions: Mapping[str, int]) -> dict[str, object]:
    return {"revisions": revisions} if revisions else {}


def _unless_1(value: object, fields: str) -> dict[str, object]:
    return {field: factor for field, factor in _pick(value, fields).items() if factor != 1}


def _pick(value: object, fields: str) -> dict[str, object]:
    return {field: getattr(value, field) for field in fields.split()}
