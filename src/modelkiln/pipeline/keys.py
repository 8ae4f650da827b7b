"""Every key under which something is stored. A key covers what decides the bytes, and no more.

A change to what a released request gives here rebuilds every store that holds it. So each key lists
its fields, and a new field may enter only where it differs from what was assumed without it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from modelkiln._util.text import digest
from modelkiln.manifest import BuildSpec
from modelkiln.targets import Target

if TYPE_CHECKING:  # the Models page needs only `request`
    from modelkiln.weights.design import Design

DECODER_FIELDS = """
    model_type vocab_size hidden context context_cap norm norm_epsilon embedding_scale logit_cap
    optional_prefix mlc_config intermediate layers heads kv_heads head_dim activation gated
    parallel_residual attention_scale scale_by_layer
""".split()
PART_FIELDS = "name sources bias transposed by_head plus_one wide".split()
ROPE_FIELDS = "theta dim scaling".split()
LIMITS_FIELDS = "context prefill_chunk".split()
_PROVENANCE = ("_name_or_path", "transformers_version")


def build(
    spec: BuildSpec,
    *,
    commit: str,
    weights: str,
    config_revision: int,
    template_from: str | None,
    compilers: Mapping[Target, list[object]],
) -> str:
    """A whole version. It needs no file of the model but config.json."""
    return digest(
        {
            "source": [spec.model_id, spec.model, commit],
            "weights": weights,
            "config": config_revision,
            "template": [spec.conv_template, template_from],
            "limits": [spec.overrides.given(), spec.compat_hash],
            "libraries": {str(target): identity for target, identity in compilers.items()},
        }
    )


def weights(commit: str, quantization: str, converter: str, method: list[object] | None) -> str:
    """`method` is what a quantization method reads besides the source."""
    return digest([commit, quantization, converter, digest(method) if method else None])


def library(
    compiler: list[object], target: Target, shape: object, overrides: Mapping[str, int]
) -> str:
    """It leaves out the weights, so that fine-tunes of one architecture share libraries."""
    return digest([compiler, str(target), shape, overrides])


def shape_of_design(design: "Design") -> object:
    decoder = design.decoder
    return {
        "decoder": {
            **_pick(decoder, DECODER_FIELDS),
            "rope": decoder.rope and _pick(decoder.rope, ROPE_FIELDS),
            "parts": {role: _pick(part, PART_FIELDS) for role, part in decoder.parts.items()},
        },
        "quantization": design.quantization,
        "limits": _pick(design.limits, LIMITS_FIELDS),
        "active_vocab_size": design.active_vocab_size,
    }


def shape_of_config(config: Mapping[str, Any], quantization: str, active_size: int) -> object:
    """Of a model that no family describes, where any key of config.json may matter."""
    return [{k: v for k, v in config.items() if k not in _PROVENANCE}, quantization, active_size]


def request(spec: BuildSpec) -> str:
    """Changes when the manifest asks for something else under this name. It rebuilds nothing."""
    return digest(spec.model_dump(mode="json", exclude_defaults=True))


def limits(spec: BuildSpec) -> str:
    """The quality limits under which a build was stopped."""
    return digest(spec.quality.model_dump(exclude_none=True))


def _pick(value: object, fields: list[str]) -> dict[str, object]:
    return {field: getattr(value, field) for field in fields}
