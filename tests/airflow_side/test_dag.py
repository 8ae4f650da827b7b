"""The DAG files as Airflow parses them. Airflow configures itself on import, so it runs apart."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from modelkiln import __version__
from modelkiln.settings import Settings
from support import CPU, CUDA, ROOT, task, write_manifest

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
        ["modelkiln_current", "modelkiln_delivery", "modelkiln_open-assistant"],
        [],
    )
    ((file, error),) = parsed["errors"].items()
    assert file.endswith("manifest_errors.py")
    assert "typo.json:6:7: tasks[0].conv_template" in error
    assert "cron.json:10:3: schedule" in error

    current, delivery, profiles = (parsed["dags"][name] for name in sorted(parsed["dags"]))
    assert current["timetable"] == profiles["timetable"] != delivery["timetable"]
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


def test_a_named_builder_has_its_tasks_and_its_pool_and_a_clash_of_ids_breaks_one_dag(project):
    manifests, orin = project / "include" / "manifests", {"target": CUDA, "builder": "orin"}
    write_manifest(manifests, task(targets=[CPU, orin], destination="both"), task(model_id="plain"))
    clash = task(targets=[orin], destination="x"), task(model_id="y", destination="x.on.orin")
    write_manifest(manifests, *clash, name="clash")
    builders = json.dumps({"orin": {"image": "jetson", "pool": "orins"}, "idle": {"image": "x"}})
    parsed = parse(project, KILN_WORKER_IMAGE="image", KILN_BUILDERS=builders)
    assert "clash.json: Task id 'x.on.orin'" in "".join(parsed["errors"].values())
    tasks = tasks_of(parsed["dags"]["modelkiln_models"])
    assert {name for name in tasks if ".on." in name} == {"both.on.orin", "toolchain.on.orin"}
    assert (tasks["both"]["pool"], tasks["both.on.orin"]["pool"]) == ("modelkiln_gpus", "orins")
    assert sorted(tasks["both"]["downstream_task_ids"]) == ["both.on.orin", "publish_index"]
    assert not any(".on." in name for name in tasks_of(parsed["dags"]["modelkiln_delivery"]))


@pytest.mark.parametrize("place", ["dags/manifests", "image/include/manifests"])
def test_the_dags_find_their_manifests_on_mwaa_and_after_a_dag_only_deploy(project, place):
    (project / place).parent.mkdir(parents=True, exist_ok=True)
    (project / "include" / "manifests").rename(project / place)
    parsed = parse(project, AIRFLOW_HOME=str(project / "image"))
    assert (len(parsed["dags"]), parsed["errors"]) == (3, {})


def test_the_deployment_files_agree_with_the_code():
    def read(path):
        return list(yaml.safe_load_all((ROOT / path).read_text()))

    assert read(".astro/config.yaml")[0]["project"]["name"]
    requirements = (ROOT / "deploy" / "mwaa" / "requirements.txt").read_text()
    assert f"modelkiln-{__version__}-" in requirements
    assert "--constraint " in requirements
    for path in (ROOT / "deploy" / "values").iterdir():
        for item in read(path)[0]["env"]:
            assert item["name"].removeprefix("KILN_").lower() in Settings.model_fields
            assert isinstance(item["value"], str)  # the chart's schema takes nothing else

    script = "import json, modelkiln.airflow.doctor as d; print(json.dumps(d.VERBS))"
    asked = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    (role,) = (item for item in read("deploy/rbac.yaml") if item["kind"] == "Role")
    granted = {rule["resources"][0]: rule["verbs"] for rule in role["rules"]}
    assert json.loads(asked.splitlines()[-1]) == granted
