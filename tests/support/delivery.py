"""A run's three steps without Airflow."""

from contextlib import contextmanager

import pytest

from modelkiln.backends.choose import choose_converter, local_toolchain
from modelkiln.errors import KilnError
from modelkiln.manifest import load_manifest
from modelkiln.pipeline.build.stage import run_stage
from modelkiln.pipeline.decisions import Options
from modelkiln.pipeline.model import SourceModel
from modelkiln.pipeline.plan.run import make_plan
from modelkiln.pipeline.publish import publish
from modelkiln.reference import process
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.store.builds import Part, part_key
from modelkiln.targets import Target
from support import CPU
from support.libraries import in_this_process, shared_library
from support.versions import made_up


def this_toolchain():
    return local_toolchain(load_settings())


def plan(path, store, toolchain=None, builders=None, deployment="", **options):
    return make_plan(
        load_manifest(path),
        store,
        toolchain or this_toolchain(),
        Options(**options),
        load_settings(),
        builders,
        deployment,
    )


def source_model(path):
    """The model of a manifest's first build."""
    spec = load_manifest(path).builds[0]
    source = open_source(spec.model, settings=load_settings())
    return SourceModel.read(spec, choose_converter(source, spec.quantization, load_settings()))


@contextmanager
def measuring():
    """Builds measure their quality, in this process, which saves importing torch for each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_QUALITY", "true")
        patch.setattr(process, "isolated", lambda call, _: call())
        yield


def finish(path, store, planned):
    causes = {}
    for decision in planned.decisions:
        try:
            for number in range(len(decision.job.stages) if decision.job else 0):
                with in_this_process():
                    run_stage(decision.job, load_settings(), number)
        except KilnError as error:
            causes[decision.name] = str(error)
    specs = {spec.name: spec for spec in load_manifest(path).builds}
    return publish(store, planned, specs, causes, "test", hold=False)


def deliver(path, store, **options):
    return finish(path, store, plan(path, store, **options))


def offer_library(path, store):
    """Leave in the store the CPU library of a manifest's first build, as an earlier one would."""
    made = shared_library(source_model(path).design, Target.parse(CPU), path.with_suffix(".so"))
    entry = made_up("earlier", {f"{CPU}.so": made.read_bytes()})
    store.upload(made, f"{entry.prefix}{CPU}.so")
    (library,) = plan(path, store).decisions[0].job.libraries
    store.write(part_key(library.key), Part(prefix=entry.prefix, files=entry.files).to_bytes())


def refusal(path, store, toolchain=None, builders=None):
    (decision,) = plan(path, store, toolchain, builders).decisions
    assert decision.action == "refuse"
    return decision.why
