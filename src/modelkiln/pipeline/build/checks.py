"""Takes a finished folder through the checks: its quality, its libraries and its answers."""

from collections.abc import Collection, Iterable

from modelkiln.backends.base import Compiler
from modelkiln.checks import adapters, answers, by_library, gate, images, pooled, scoring, smoke
from modelkiln.errors import CheckError
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build.weights import basis_of
from modelkiln.pipeline.build_plan import BuildPlan
from modelkiln.pipeline.model import SourceModel
from modelkiln.quantization import Plain
from modelkiln.reference import texts
from modelkiln.runtime.chat.chat_config import is_pooled
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.image_probe import IMAGE_PROBE_FILE
from modelkiln.runtime.probe import PROBE_FILE
from modelkiln.store.builds import Part
from modelkiln.store.pooling_records import POOLING_PROBE_FILE
from modelkiln.store.records import NOT_MEASURED, Checks, Quality, Run, Weights
from modelkiln.targets import Target
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.design import Design


def check_version(
    plan: BuildPlan,
    model: SourceModel,
    weights: Weights,
    attempt: Attempt,
    libraries: dict[Target, Compiler],
    reused: Part | None,
) -> Checks:
    """Score the weights and run the libraries. `reused` has what the weights scored before."""
    if model.design and model.pooling:
        checks = _check_pooled(plan, model, model.design, attempt, libraries)
    else:
        checks = _check_chat(plan, model, weights, attempt, libraries, reused)
    if model.design and model.design.tower:
        checks.image_kl = _check_images(plan, model, basis_of(weights, attempt), attempt, libraries)
    gate.require_other_figures(checks, plan.spec.quality)
    checks.degraded = checks.degradation(weights, plan.spec.quantization)
    return checks


def _check_pooled(
    plan: BuildPlan,
    model: SourceModel,
    design: Design,
    attempt: Attempt,
    libraries: Iterable[Target],
) -> Checks:
    folder, settings, judged = attempt.folder, model.converter.settings, None
    if plan.measure:
        sample = texts.evaluation(plan.spec.evaluation_text)
        overridden = bool(plan.spec.overrides.context_window_size)
        with attempt.step("measure quality"):
            judged = pooled.judge(model.source, design, folder, sample, settings, overridden)
    checks = Checks()
    for target in sorted(libraries, key=Target.rank):  # the CPU's results are the recorded ones
        with attempt.step(f"check {target}"):
            ran, parity = pooled.run(folder, target, judged, settings)
        checks.runs, checks.parity = [*checks.runs, ran], checks.parity or parity
    attempt.send(folder / POOLING_PROBE_FILE)
    return checks


def _check_images(
    plan: BuildPlan,
    model: SourceModel,
    basis: ChangeOfBasis,
    attempt: Attempt,
    libraries: Iterable[Target],
) -> float | None:
    """Run each library's tower. Returns the greatest KL after a photograph, if it is measured."""
    folder, settings, judged, found = attempt.folder, model.converter.settings, None, []
    if plan.measure and model.design:
        with attempt.step("show the source a photograph"):
            judged = images.judge(model.source, model.design, basis, folder, settings)
    for target in sorted(libraries, key=Target.rank):
        with attempt.step(f"check images with {target}"):
            found.append(images.run(folder, target, judged, settings))
    attempt.send(folder / IMAGE_PROBE_FILE)
    return max(kl for kl in found if kl is not None) if judged else None


def _check_chat(
    plan: BuildPlan,
    model: SourceModel,
    weights: Weights,
    attempt: Attempt,
    libraries: dict[Target, Compiler],
    reused: Part | None,
) -> Checks:
    spec, dialogue = plan.spec, Dialogue(attempt.folder)
    design = model.design if plan.measure else None
    answers.require_room_after_system_message(dialogue, dialogue.context)
    questions = answers.questions(dialogue, dialogue.context, design) if design else []
    quality, expected = reused.quality if reused else None, None
    sources = dict(reused.source_answers) if reused else {}
    # The source of gen_config_only weights may have moved on, so they keep their figures.
    same_source = weights.commit == plan.origin.commit
    if design:
        sample = texts.evaluation(spec.evaluation_text)
        known = (
            quality is not None
            and (quality.text_sha256, quality.method) == (sample.sha256, scoring.method(design))
            and all(question.key in sources for question in questions)
        )
        with attempt.step("measure quality"):
            scored = scoring.score(
                model.source,
                design,
                model.prompt,
                attempt.folder,
                sample,
                questions,
                model.converter.settings,
                against_source=same_source and not known,
                nearest=plan.conversions[0].method == Plain.name and not weights.calibrated,
            )
        quality, expected = scored.quality or quality, scored.expected
        sources |= scored.source_answers
    elif plan.measure and same_source:
        quality = _score_by_library(model, attempt, libraries, quality)
    if quality:
        gate.require_quality(quality, spec.quality, plan.baseline)
    elif gate.has_limits(spec.quality):
        raise CheckError(
            "These weights were never measured, and their source has moved on. Remove "
            "gen_config_only or the quality limits."
        )

    runs, probes, samples = [], {}, []
    for target, compiler in libraries.items():
        asked = questions if target == _fastest(libraries) else []
        with attempt.step(f"check {target}"):
            ran, probes[target], said, _ = smoke.run(
                compiler, attempt.folder, target, expected, asked
            )
        runs.append(ran)
        samples += [
            answers.sample(q, a, sources.get(q.key)) for q, a in zip(asked, said, strict=True)
        ]
    if probes:  # devices are held to the CPU's logits, where there is a choice
        attempt.send(probes[min(probes, key=Target.rank)].save(attempt.folder))
    return Checks(runs=runs, quality=quality or NOT_MEASURED, answers=samples)


def check_added(
    attempt: Attempt, libraries: dict[Target, Compiler], adapter_names: Collection[str]
) -> list[Run]:
    """Hold the libraries that a later stage adds to the logits that the version has recorded.

    That needs neither torch nor the source's weights, which an Orin may lack.
    """
    runs, folder = [], attempt.folder
    for target, compiler in libraries.items():
        if is_pooled(folder):
            with attempt.step(f"check {target}"):
                runs.append(pooled.run(folder, target, None, compiler.settings)[0])
            continue
        expected = smoke.Expected.recorded(folder) if (folder / PROBE_FILE).exists() else None
        with attempt.step(f"check {target}"):
            ran, probe, *_ = smoke.run(compiler, folder, target, expected, [])
            adapters.require_as_recorded(compiler, folder, target, adapter_names)
            if (folder / IMAGE_PROBE_FILE).exists():
                images.run(folder, target, None, compiler.settings)
        runs.append(ran)
        if not expected:
            attempt.send(probe.save(folder))
    return runs


def _score_by_library(
    model: SourceModel, attempt: Attempt, libraries: dict[Target, Compiler], before: Quality | None
) -> Quality | None:
    """The quality of weights that only mlc-llm reads, from the logits of one of their libraries."""
    sample, folder = texts.evaluation(model.spec.evaluation_text), attempt.folder
    if before and before.text_sha256 != sample.sha256:
        before = None
    found: Quality | str = before or "none of its libraries can run on the default builder"
    if target := _fastest(libraries):
        if before and before.method == by_library.method(target, Dialogue(folder).context):
            return before
        with attempt.step("measure quality"):
            found = by_library.score(
                model.source, model.vocabulary, libraries[target], target, folder, sample
            )
    if isinstance(found, Quality):
        return found
    if gate.must_measure(model.spec):
        raise CheckError(
            f"The manifest asks for quality figures, and {found}. Only mlc-llm reads these "
            'weights, so there is no other way. Mend that, or remove "quality" and evaluation_text.'
        )
    attempt.warnings.append(f"Its quality is not measured, since {found}.")
    return None


def _fastest(libraries: dict[Target, Compiler]) -> Target | None:
    return max(libraries, key=lambda target: bool(target.sm), default=None)
