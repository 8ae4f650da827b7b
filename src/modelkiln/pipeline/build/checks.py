"""Takes a finished folder through the checks, and remembers a build that they stopped."""

from collections.abc import Iterator
from contextlib import contextmanager

from modelkiln.backends.base import Compiler
from modelkiln.checks import answers, by_library, gate, scoring, smoke
from modelkiln.errors import CheckError
from modelkiln.pipeline import keys
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build_plan import Job
from modelkiln.pipeline.model import Blueprint
from modelkiln.reference import texts
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.store import Store, builds
from modelkiln.store.builds import Part, Stop
from modelkiln.store.records import NOT_MEASURED, Checks, Quality
from modelkiln.targets import Target


def check(
    job: Job,
    blueprint: Blueprint,
    attempt: Attempt,
    libraries: dict[Target, Compiler],
    reused: Part | None,
) -> Checks:
    """`reused` holds what reused weights scored before."""
    dialogue, design = Dialogue(attempt.folder), blueprint.design if job.measure else None
    questions = answers.questions(dialogue, dialogue.context, job.spec.prompts, design)
    quality, expected = reused.quality if reused else None, None
    sources = dict(reused.source_answers) if reused else {}
    if design:
        sample = texts.evaluation(job.spec.evaluation_text)
        known = (
            quality is not None
            and (quality.text_sha256, quality.method) == (sample.sha256, scoring.method(design))
            and all(question.key in sources for question in questions)
        )
        # The source of gen_config_only weights may have moved on, so they keep their figures.
        stale = not known and job.weights.commit == job.commit
        with attempt.step("measure quality"):
            scored = scoring.score(
                blueprint.source,
                design,
                blueprint.prompt,
                attempt.folder,
                sample,
                questions,
                blueprint.settings,
                against_source=stale,
                nearest=not job.weights.calibrated,
            )
        quality, expected = scored.quality or quality, scored.expected
        sources |= scored.source_answers
    elif job.measure and job.weights.commit == job.commit:
        quality = _by_library(job, blueprint, attempt, libraries, quality)
    _require_quality(job, quality)

    runs, given, samples = [], {}, []
    answering = _fastest(libraries)
    for target, compiler in libraries.items():
        asked = questions if target == answering else []
        with attempt.step(f"check {target}"):
            ran, given[target], said = smoke.run(compiler, attempt.folder, target, expected, asked)
        runs.append(ran)
        samples += [
            answers.sample(q, a, sources.get(q.key)) for q, a in zip(asked, said, strict=True)
        ]
    answers.require_answers(job.spec.prompts, samples)
    if given:  # devices are held to the CPU's logits, where there is a choice
        attempt.send(given[min(given, key=Target.rank)].save(attempt.folder))
    revision = 1 if job.spec.gen_config_only else blueprint.toolchain.source_revision
    checks = Checks(
        runs=runs, quality=quality or NOT_MEASURED, answers=samples, source_revision=revision
    )
    checks.degraded = checks.degradation(job.weights, job.spec.quantization)
    return checks


def _by_library(
    job: Job,
    blueprint: Blueprint,
    attempt: Attempt,
    libraries: dict[Target, Compiler],
    before: Quality | None,
) -> Quality | None:
    sample, folder = texts.evaluation(job.spec.evaluation_text), attempt.folder
    if before and before.text_sha256 != sample.sha256:
        before = None
    found: Quality | str = before or "none of its libraries can run on the default builder"
    if target := _fastest(libraries):
        if before and before.method == by_library.method(target, Dialogue(folder).context):
            return before
        with attempt.step("measure quality"):
            found = by_library.score(
                blueprint.source, blueprint.vocabulary, libraries[target], target, folder, sample
            )
    if isinstance(found, Quality):
        return found
    if gate.must_measure(job.spec):
        raise CheckError(
            f"The manifest asks for quality figures, and {found}. Only mlc-llm reads these "
            'weights, so there is no other way. Mend that, or remove "quality" and evaluation_text.'
        )
    attempt.warnings.append(f"Its quality is not measured, since {found}.")
    return None


def _fastest(libraries: dict[Target, Compiler]) -> Target | None:
    return max(libraries, key=lambda target: bool(target.sm), default=None)


def _require_quality(job: Job, quality: Quality | None) -> None:
    if quality:
        gate.require_quality(quality, job.spec.quality, job.published_quality)
    elif gate.has_limits(job.spec.quality):
        raise CheckError(
            "These weights were never measured, and their source has moved on. Remove "
            "gen_config_only or the quality limits."
        )


@contextmanager
def remembering_stops(store: Store, job: Job) -> Iterator[None]:
    """So that later plans start no pod for a build that is bound to fail."""
    try:
        yield
    except CheckError as error:
        stop = Stop(cause=str(error), limits=keys.limits(job.spec))
        store.write(builds.stop_key(job.spec.name, job.key), stop.to_bytes())
        raise
