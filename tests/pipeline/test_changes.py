"""What a run changes for consumers, and says of that. Plans are real, and builds made up."""

import pytest

from modelkiln.manifest import load_manifest
from modelkiln.pipeline.publish import publish
from modelkiln.store import builds
from modelkiln.store.index import read_index
from modelkiln.store.status import read_status
from modelkiln.targets import host_cpu
from support import CPU, CUDA, kiln, task, write_manifest
from support.delivery import plan, this_toolchain
from support.versions import promote, served, uploaded

NAME, HOPPER = "tiny-q4f16_1-MLC", f"{host_cpu()}-cu126-sm90"


@pytest.fixture
def run(folder_store, tmp_path):
    def go(*tasks, checks=None, toolchain=None, hold=False, **options):
        path = write_manifest(tmp_path, *tasks)
        planned = plan(path, folder_store, toolchain, **options)
        for job in [
            job for d in planned.decisions for job in d.jobs if not planned.options.dry_run
        ]:
            made = uploaded(
                folder_store,
                job.spec.name,
                targets=[library.target for library in job.libraries],
                key=job.key,
                weights=job.weights,
                checks=checks or {},
            )
            builds.commit_build(folder_store, made, job.replaces)
        specs = {spec.name: spec for spec in load_manifest(path).builds}
        return publish(folder_store, planned, specs, {}, "test", hold=hold)

    return go


def targets(store):
    return {library.target for library in read_index(store).models[NAME].libraries}


def test_an_override_adds_its_targets_and_takes_none_away(run, folder_store):
    wanted = task(targets=[CPU, CUDA])
    run(wanted)
    assert not run(wanted, targets=[CUDA]).index_changed
    (outcome,) = run(wanted, targets=[HOPPER]).outcomes
    assert targets(folder_store) == {CPU, CUDA, HOPPER}
    assert (outcome.change.added, outcome.change.withdrawn) == ([HOPPER], [])
    assert f"The next run without an override withdraws {HOPPER}" in outcome.warnings[-1]


def test_an_override_leaves_the_targets_of_a_held_version_waiting(run, folder_store):
    run(task(targets=CPU))
    run(task(targets=[CPU, CUDA]), hold=True)
    assert not run(task(targets=[CPU, CUDA]), targets=[CPU], hold=True).index_changed


def test_a_dry_run_and_a_summary_say_which_version_and_targets_come_and_go(
    run, folder_store, tmp_path
):
    run(task(targets=[CPU, CUDA]))
    first, changed = served(folder_store)[NAME], task(targets=[CPU, HOPPER])
    moves = f"in place of {first}. Targets added: {HOPPER}. Targets withdrawn: {CUDA}."
    assert f"{NAME}: Would serve a new version {moves}" in str(run(changed, dry_run=True))
    summary, second = run(changed), served(folder_store)[NAME]
    assert f"{NAME}: Serves {second} {moves}" in str(summary)
    assert "No served version would be replaced." in str(run(changed, dry_run=True))
    assert run(changed).changes == []

    back = write_manifest(tmp_path, task(targets=[CPU, CUDA]))
    said = kiln("plan", back, "--store", folder_store.address, KILN_HOLD="true").stdout
    assert f"Would hold {first}, because KILN_HOLD is set." in " ".join(said.split())


@pytest.mark.parametrize("options", [{}, {"targets": [CPU]}], ids=["defaults", "override"])
def test_a_version_that_lacks_a_served_target_is_held_unless_the_task_left_it_out(
    run, folder_store, monkeypatch, options
):
    run(task(targets=[CPU, HOPPER]))
    monkeypatch.delenv("KILN_TARGETS")
    older = this_toolchain().model_copy(update={"gpus": [80], "gpu": None})
    summary = run(task(), toolchain=older, **options)
    assert f"because the builder cannot make {HOPPER}, which is served" in str(summary)
    assert (len(summary.waiting), targets(folder_store)) == (1, {CPU, HOPPER})
    run(task(targets=CPU), toolchain=older)
    assert targets(folder_store) == {CPU}


def test_a_one_off_run_neither_marks_a_healthy_task_as_failed_nor_a_failed_one_as_healthy(
    run, folder_store
):
    def cause():
        return read_status(folder_store, "models").builds[NAME].cause

    impossible, broken = (
        f"{host_cpu()}-cu128-sm80",
        this_toolchain().model_copy(update={"tvm": None}),
    )
    run(task())
    assert run(task(), targets=[impossible]).failures
    assert run(task(), force=True, toolchain=broken).failures
    assert cause() is None
    assert run(task(targets=impossible)).failures
    assert not run(task(targets=impossible), targets=[CPU]).failures
    assert impossible in cause()


@pytest.mark.parametrize(
    ("keys", "calibration", "held"),
    [
        ({}, "light", True),
        ({"quality": {"max_kl": 0.5}}, "light", True),
        ({"quantization": "q0f16", "destination": NAME}, "off", True),
        ({"calibrate": True}, "off", True),
        ({"quality": {"max_kl": 1}}, "light", False),
        ({"calibrate": False}, "light", False),
        ({}, "off", False),
    ],
)
def test_a_degraded_version_is_held_unless_it_was_asked_for(
    run, folder_store, monkeypatch, keys, calibration, held
):
    run(task(system_message="Before."))
    before = served(folder_store)
    monkeypatch.setenv("KILN_QUALITY", "true")
    monkeypatch.setenv("KILN_CALIBRATION", calibration)
    summary = run(task(**keys), checks={"degraded": "It loops."})
    assert (served(folder_store) == before, bool(summary.waiting)) == (held, held)
    assert ("because it is degraded" in str(summary)) == held


def test_a_degraded_version_waits_through_later_runs_and_stays_once_promoted(run, folder_store):
    wanted = task(quantization="q0f16", destination=NAME)
    (first,) = run(wanted, checks={"degraded": "It loops."}).waiting
    assert f"Would hold {first.version}, because it is degraded" in str(run(wanted, dry_run=True))
    assert (run(wanted).waiting, served(folder_store)) == ([], {})
    promote(folder_store, NAME)
    assert (run(wanted).changes, served(folder_store)) == ([], {NAME: first.version})
    (same_weights,) = run(wanted | {"license": "mit"}, checks={"degraded": "It loops."}).outcomes
    assert served(folder_store) == {NAME: same_weights.version} != {NAME: first.version}
