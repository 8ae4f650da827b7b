"""Pods that end in seconds, and pods whose tasks end first, under a real scheduler."""

import json
import os

import psutil
import pytest

from support import CPU, servers, task, wait_for, write_manifest
from support.cluster import kubectl

pytestmark = pytest.mark.cluster
DOCTOR_RUNS = int(os.environ.get("DOCTOR_RUNS", "3"))
# A worker that has deferred stays until its task has resumed, as one on a busy machine can.
SLOW_EXIT = """
import functools, pathlib, time

def slowly(run, ti, *arguments):
    resumed = pathlib.Path(__file__).with_name(str(ti.id))
    if ti._ti_context_from_server.next_method:
        resumed.touch()
        time.sleep(5)
    result, end = run(ti, *arguments), time.monotonic() + 18
    while result[0] == "deferred" and not resumed.exists() and time.monotonic() < end:
        time.sleep(0.1)
    return result

def task_policy(task):
    from airflow.sdk.execution_time import task_runner

    if not isinstance(task_runner.run, functools.partial):
        task_runner.run = functools.partial(slowly, task_runner.run)
"""


def manifests(deployment):
    tiny = task("HF://org/tiny", targets=CPU)
    return write_manifest(deployment.folder / "manifests", tiny, schedule=None).parent


def test_a_pod_that_ends_before_its_worker_has_exited_fails_no_task_and_does_not_stay(deployment):
    (config := deployment.folder / "config").mkdir()
    (config / "airflow_local_settings.py").write_text(SLOW_EXIT)
    slow = {"PYTHONPATH": str(config), "KILN_RETRIES": "0"}
    with servers.airflow_ui(manifests(deployment), deployment.environment | slow) as ui:
        # The pod's own first request is refused, so it ends at once.
        deployment.hub.fault = lambda request: (
            deployment.builds() and (404, {"X-Error-Code": "RepoNotFound"}, b"")
        )
        try:
            run = ui.trigger("modelkiln_models")
            assert ui.end_of(run)[1]["tiny"] == "failed"
        finally:
            deployment.hub.fault = lambda request: None
        assert (config / ui.tasks(run)["tiny"]["id"]).exists()
        assert "org/tiny" in ui.summary(run)["outcomes"][0]["detail"]

        for _ in range(DOCTOR_RUNS):
            state, states = ui.end_of(ui.trigger("modelkiln_models", doctor=True))
            assert (state, states["toolchain"]) == ("success", "success")
            deployment.require_no_pods()
        assert len(deployment.pods) == 2 + DOCTOR_RUNS
        assert ui.api("eventLogs?event=state%20mismatch")["event_logs"] == []


def test_the_run_deletes_the_pod_of_a_killed_worker_and_no_other(deployment):
    waiting = {"KILN_DEFERRABLE": "false", "KILN_RETRIES": "0"}
    with (
        servers.airflow_ui(manifests(deployment), deployment.environment | waiting) as ui,
        deployment.stalled() as reached,
    ):
        run = ui.trigger("modelkiln_models")
        reached()
        (pod,) = deployment.builds()
        # The same task's pod, of a run that another Airflow has.
        metadata = {key: pod["metadata"][key] for key in ("labels", "annotations")}
        metadata["annotations"] = metadata["annotations"] | {"modelkiln/run-id": "elsewhere"}
        spec = pod["spec"] | {"nodeName": None, "nodeSelector": {"kind": "nowhere"}}
        other = pod | {"metadata": metadata | {"name": "other"}, "spec": spec, "status": None}
        kubectl("create", "--namespace=modelkiln", "--filename=-", input=json.dumps(other))
        ours = {p.pid: p for p in psutil.Process(ui.process.pid).children(recursive=True)}
        ours[ui.tasks(run)["tiny"]["pid"]].kill()
        assert ui.end_of(run)[1]["tiny"] == "failed"
        names = "get", "pods", "--namespace=modelkiln", "--output=name"
        wait_for(lambda: kubectl(*names).split() == ["pod/other"], "the pod to go", 90)
    kubectl("delete", "pod", "other", "--namespace=modelkiln")
