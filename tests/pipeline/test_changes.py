"""What a run changes for consumers, and says of that. Plans are real, and builds made up."""

import json
import shutil

import pytest

from modelkiln.errors import InputError
from modelkiln.manifest import load_manifest
from modelkiln.pipeline.publish import publish
from modelkiln.store import builds
from modelkiln.store.index import read_index
from modelkiln.store.status import read_status, status_key
from modelkiln.targets import host_cpu
from support import CPU, CUDA, kiln, task, write_manifest
from support.delivery import plan, this_toolchain
from support.models import edit_json
from support.versions import promote, served, uploaded

NAME, HOPPER = "tiny-q4f16_1-MLC", f"{host_cpu()}-cu126-sm90"


@pytest.fixture
def run(folder_store, tmp_path):
    def go(*tasks, folder=".", name=None, checks=None, toolchain=None, hold=False, **options):
        path = write_manifest(tmp_path / folder, *tasks)
        if name:
            edit_json(path, name=name)
        planned = plan(path, folder_store, toolchain, **options)
        for job in [d.job for d in planned.decisions if d.job and not planned.options.dry_run]:
            made = uploaded(
                folder_store,
                job.spec.name,
                targets=[library.target for library in job.libraries],
                key=job.key,
                weights=job.weights,
                checks=checks or {},
            )
            builds.commit_build(folder_store, made, job.stages[-1].replaces)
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
    with pytest.raises(InputError, match=rf"It loops.\n.* --version {first.version}"):
        promote(folder_store, NAME)
    promote(folder_store, NAME, named=True)
    assert (run(wanted).changes, served(folder_store)) == ([], {NAME: first.version})
    (same_weights,) = run(wanted | {"license": "mit"}, checks={"degraded": "It loops."}).outcomes
    assert served(folder_store) == {NAME: same_weights.version} != {NAME: first.version}


def models(*names):
    return [task(model_id=name, destination=name) for name in names]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({"folder": "a"}, {"folder": "b"}), ({"deployment": "a.test"}, {"deployment": "b.test"})],
    ids=["folders", "deployments"],
)
def test_two_manifests_of_one_file_name_prune_only_their_own_models(
    run, folder_store, ours, theirs
):
    run(*models("a1", "a2", "both"), **ours)
    run(*models("b1", "both"), task("absent", destination="b2"), **theirs)
    for dry_run in (True, False):
        summary = run(*models("a1"), prune=True, dry_run=dry_run, **ours)
        assert (summary.pruned or summary.would_prune, summary.spared) == (["a2"], ["b1", "both"])
        assert "may own them: b1, both. If there is no other" in str(summary)
    assert read_status(folder_store, "models").builds["b2"].cause
    assert run(prune=True, **theirs).pruned == ["b1", "both"]
    assert list(served(folder_store)) == ["a1"]


def test_a_manifest_that_moves_keeps_its_models_and_a_name_claims_the_rest(run, tmp_path):
    run(*models("kept", "dropped"), folder="old")
    run(*models("orphan"), folder="other")
    shutil.rmtree(tmp_path / "old")
    shutil.rmtree(tmp_path / "other")
    run(*models("kept"), folder="new")
    assert run(*models("kept"), folder="new", prune=True).pruned == ["dropped"]
    assert run(*models("kept"), folder="new", name="models", prune=True).pruned == ["orphan"]


def test_models_keep_their_files_in_a_store_that_recorded_no_listings(run, folder_store):
    run(*models("a1"), folder="a")
    run(*models("b1", "b2"), folder="b")
    status = json.loads(folder_store.read(key := status_key("models")).data)
    del status["listings"], status["builds"]["a1"]  # each run dropped the reports of the other
    folder_store.write(key, json.dumps(status).encode())
    assert run(*models("a1"), folder="a", prune=True).pruned == []
    assert run(*models("b1"), folder="b", prune=True).pruned == ["b2"]
    assert run(folder="a", prune=True).pruned == ["a1"]
