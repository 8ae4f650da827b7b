"""Stops a build whose measured quality is too low."""

from modelkiln.errors import CheckError, about
from modelkiln.manifest import BuildSpec, QualityLimits
from modelkiln.store.pooling_records import DEGRADED_BELOW
from modelkiln.store.records import DEGRADED_KL, Adapter, Checks, Quality

MAX_KL = 5.0
"""The default limit: above the worst plain rounding, and below damage (see docs/quality.md)."""
MAX_REGRESSION = 1.5
_FLOORS = {"cosine": 0.7, "neighbours": 0.4, "order": 0.65}
"""The default limits of embedders and rerankers: below the worst rounding, and above chance."""
_NOISE = 0.02


def has_limits(limits: QualityLimits) -> bool:
    """Whether the manifest sets a limit that only a measured version can meet."""
    return bool(limits.of_figures().keys() - {"max_regression"})


def must_measure(spec: BuildSpec) -> bool:
    return bool(spec.evaluation_text) or has_limits(spec.quality)


def allows_degraded(limits: QualityLimits) -> bool:
    """Whether one of the manifest's own limits reaches past where a version is degraded."""
    given = limits.of_figures()
    if any(given.get(f"min_{key}", 1) < least for key, least in DEGRADED_BELOW.items()):
        return True
    return limits.max_kl is not None and limits.max_kl > DEGRADED_KL


def _stop_for(problems: list[str], remedy: str) -> None:
    """Stop the build if there are problems. `remedy` comes before "a finer quantization"."""
    if problems:
        raise CheckError(
            f"The quality gate stopped this build: {'; '.join(problems)}. {remedy} a finer "
            'quantization, or change the limit under "quality" in the manifest.'
        )


def require_quality(quality: Quality, limits: QualityLimits, published: Quality | None) -> None:
    problems = []
    max_kl = MAX_KL if limits.max_kl is None else limits.max_kl
    ratio = quality.perplexity / quality.source_perplexity
    if not quality.kl <= max_kl:
        problems.append(
            f"its KL divergence from the source is {quality.kl:.3f}, above max_kl {max_kl:g}"
        )
    if limits.max_perplexity_ratio is not None and not ratio <= limits.max_perplexity_ratio:
        problems.append(
            f"its perplexity is {ratio:.2f} times the source's, above max_perplexity_ratio "
            f"{limits.max_perplexity_ratio:g}"
        )
    if limits.min_top1 is not None and quality.top1 < limits.min_top1:
        problems.append(
            f"its top token agrees at {quality.top1:.3f}, below min_top1 {limits.min_top1:g}"
        )
    factor = MAX_REGRESSION if limits.max_regression is None else limits.max_regression
    if published and published.is_like(quality) and quality.kl > published.kl * factor + _NOISE:
        problems.append(
            f"its KL divergence is {quality.kl:.3f} against the published version's "
            f"{published.kl:.3f}, beyond max_regression {factor:g}"
        )
    _stop_for(problems, "Choose" if quality.library else 'Set "calibrate": true, choose')


def require_other_figures(checks: Checks, limits: QualityLimits) -> None:
    """Hold an embedder's, a reranker's or an image tower's figures to the limits for those."""
    problems, max_kl = [], MAX_KL if limits.max_kl is None else limits.max_kl
    for key, value in checks.parity.figures.items() if checks.parity else ():
        if not value >= (least := limits.of_figures().get(f"min_{key}", _FLOORS[key])):
            problems.append(f"its {key} figure is {value:.4f}, below min_{key} {least:g}")
    if checks.image_kl is not None and not checks.image_kl <= max_kl:
        problems.append(f"its KL after an image is {checks.image_kl:.3f}, above max_kl {max_kl:g}")
    _stop_for(problems, "Choose")


def require_adapter_quality(name: str, adapter: Adapter, limits: QualityLimits) -> None:
    """Hold an adapter, if it was measured, to all of a task's limits but `max_regression`."""
    if adapter.quality:
        with about(f"Its adapter {name}"):
            require_quality(adapter.quality, limits, None)
