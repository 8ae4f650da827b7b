"""The DAG files as Airflow parses them. Airflow configures itself on import, so it runs apart."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, task, write_manifest

PARSE = """
import json, socket, sys
from airflow.dag_processing.dagbag import DagBag
from airflow.serialization.serialized_objects import DagSerialization
socket.socket.connect = socket.getaddrinfo = None
bag = DagBag(sys.argv[1])
dags = {name: DagSerialization.to_dict(dag)["dag"] for name, dag in bag.dags.items()}
heavy = sorted({"tvm", "torch", "huggingface_hub"} & sys.modules.keys())
print(json.dumps({"dags": dags, "errors": bag.import_errors, "heavy": heavy}))
"""


@pytest.fixture
def project(tmp_path):
    for name in ("dags", "include"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def parse(project, **environment):
    command = [sys.executable, "-c", PARSE, project / "dags"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def tasks_of(dag):
    return {item["__var"]["task_id"]: item["__var"] for item in dag["tasks"]}


def test_a_broken_manifest_is_an_import_error_that_leaves_the_other_dags_alone(project):
    manifests = project / "include" / "manifests"
    write_manifest(manifests, task(conv_template="chatlm"), name="typo")
    write_manifest(manifests, task(), name="cron", schedule="61 * * * *")
    parsed = parse(project)
    assert (sorted(parsed["dags"]), parsed["heavy"]) == (
        ["modelkiln_delivery", "modelkiln_open-assistant"],
        [],
    )
    ((file, error),) = parsed["errors"].items()
    assert file.endswith("manifest_errors.py")
    assert "typo.json:6:7: tasks[0].conv_template" in error
    assert "cron.json:10:3: schedule" in error

    delivery, profiles = (parsed["dags"][name] for name in sorted(parsed["dags"]))
    tasks = tasks_of(delivery)
    builds = tasks.keys() - {"plan", "publish_index", "announce_index", "publish_succeeded"}
    assert (len(builds), "gemma-2-9b-it-q4f16_ft-MLC" in builds) == (13, True)
    assert set(tasks["plan"]["downstream_task_ids"]) == builds | {"publish_index"}
    assert {tuple(tasks[name]["downstream_task_ids"]) for name in builds} == {("publish_index",)}
    assert (
        delivery["timetable"]["__var"]["expression"],
        delivery["max_active_runs"],
        delivery["catchup"],
    ) == ("0 0 * * *", 1, False)
    assert profiles["timetable"]["__type"].endswith("NullTimetable")


def test_with_a_cluster_each_build_is_a_pod_and_every_parse_is_the_same(project):
    first, second = (
        parse(project, KILN_WORKER_IMAGE="image", KILN_GPUS="2", PYTHONHASHSEED=seed)
        for seed in "12"
    )
    assert (first, first["errors"]) == (second, {})
    tasks = tasks_of(first["dags"]["modelkiln_delivery"])
    build = tasks["Qwen2.5-7B-Instruct-q4f16_ft-MLC"]
    assert (build["task_type"], build["pool"], build["pool_slots"]) == (
        "BuildPodOperator",
        "modelkiln_gpus",
        2,
    )
    assert not build.get("template_fields")
    assert tasks["toolchain"]["downstream_task_ids"] == ["plan"]
