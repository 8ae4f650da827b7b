"""A named builder's job: the version so far, with its own libraries added and run."""

from concurrent.futures import ThreadPoolExecutor

from modelkiln.checks import smoke
from modelkiln.errors import InputError
from modelkiln.pipeline.build.attempt import new_attempt
from modelkiln.pipeline.build.checks import remembering_stops
from modelkiln.pipeline.build.commit import seal
from modelkiln.pipeline.build.libraries import Libraries
from modelkiln.pipeline.build_plan import Job
from modelkiln.pipeline.model import Blueprint
from modelkiln.runtime.probe import PROBE_FILE
from modelkiln.store import Store, builds
from modelkiln.store.builds import Part
from modelkiln.store.records import PROVENANCE, Version, now


def extend(job: Job, blueprint: Blueprint, store: Store) -> Version:
    name, settings = job.spec.name, blueprint.settings
    base = builds.find_build(store, name, str(job.extends))
    if base is None:
        raise InputError(
            f"The builder before {job.builder} has not delivered its part of {name}. Clear the "
            "model's first task with those that follow it, or start a new run."
        )
    files = [file for file in base.files if file.path != PROVENANCE]
    with new_attempt(store, name, settings.scratch, base.size) as attempt:
        libraries, runs = Libraries(job, blueprint, attempt), list(base.checks.runs)
        attempt.take(Part(prefix=base.prefix, files=files), base.version)
        with remembering_stops(store, job):
            with ThreadPoolExecutor(settings.thread_count) as pool:
                for library in libraries.start(pool):
                    library.result()
            for target, compiler in libraries.runnable.items():
                # The recorded logits need neither torch nor the source, which an Orin may lack.
                recorded = (attempt.folder / PROBE_FILE).exists()
                expected = smoke.Expected.recorded(attempt.folder) if recorded else None
                with attempt.step(f"check {target}"):
                    ran, probe, _ = smoke.run(compiler, attempt.folder, target, expected, [])
                runs.append(ran)
                if not recorded:
                    attempt.send(probe.save(attempt.folder))
        sent, where = attempt.finish(), f" on {job.builder}"
        tools = {tool + where: version for tool, version in blueprint.toolchain.versions.items()}
        steps = [step.model_copy(update={"name": step.name + where}) for step in attempt.steps]
        changes = {
            "version": attempt.version,
            "prefix": attempt.prefix,
            "key": job.key,
            "built_at": now(),
            "libraries": [*base.libraries, *libraries.records],
            "checks": base.checks.model_copy(update={"runs": runs}),
            "tools": base.tools | tools,
            "steps": [*base.steps, *steps],
            "files": sent,
        }
        return seal(attempt, base.model_copy(update=changes), job)
