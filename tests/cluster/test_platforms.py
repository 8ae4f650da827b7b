"""Several builders, what clouds do to pods, and the doctor."""

import json
import signal

import psutil
import pytest
import yaml

from modelkiln import __version__
from modelkiln.store.index import read_index
from support import CPU, CUDA, ROOT, cluster, open_store, servers, task, wait_for, write_manifest
from support.cluster import kubectl
from support.cluster.deployment import HF_TOKEN
from support.models import write_model

pytestmark = pytest.mark.cluster
NAME = "tiny-q4f16_1-MLC"
ON_EDGE = {"target": CPU, "builder": "edge"}
# The labels that each platform gives a GPU node, as its own source or reference has them.
LABELS = {
    "gke": {"cloud.google.com/gke-accelerator": "nvidia-l4"},
    "eks-karpenter": {"karpenter.k8s.aws/instance-gpu-name": "a10g"},
    "gpu-operator": {"nvidia.com/gpu.present": "true"},
}


@pytest.fixture
def label():
    given = {}

    def add(labels):
        given.update(labels)
        kubectl("label", "node", cluster.NODE, *(f"{k}={v}" for k, v in labels.items()))

    yield add
    kubectl("label", "node", cluster.NODE, *(f"{key}-" for key in given))


def edge(**changes):
    builder = {"image": cluster.SECOND_WORKER, "gpus": 0, "pool": "edge"} | changes
    return {"KILN_BUILDERS": json.dumps({"edge": builder})}


def index_of(deployment):
    return read_index(open_store(deployment.store, {"AWS_ENDPOINT_URL": deployment.hub.endpoint}))


def faults(found):
    return {subject: detail for subject, (state, detail) in found.items() if state == "problem"}


def test_two_builders_make_one_version_and_the_doctor_sees_their_pools(deployment, label):
    label({"kind": "edge"})
    tiny = task("HF://org/tiny", targets=[CUDA, ON_EDGE])
    manifests = write_manifest(deployment.folder / "manifests", tiny, schedule=None).parent
    environment = deployment.environment | edge(node_selector={"kind": "edge"})
    with servers.airflow_ui(manifests, environment) as ui:
        with deployment.stalled() as reached:
            run = ui.trigger("modelkiln_models")
            reached()
            wait_for(lambda: f"{NAME}: fetch" in deployment.logs(), "the pod's log", 60)
            assert ui.tasks(run)["tiny"]["state"] == "deferred"
        assert ui.end_of(run)[0] == "success"
        assert [
            (spec["containers"][0]["image"], spec.get("nodeSelector"))
            for spec in (pod["spec"] for pod in deployment.builds())
        ] == [(cluster.WORKER, None), (cluster.SECOND_WORKER, {"kind": "edge"})]
        assert ui.tasks(run)[f"{NAME}.on.edge"]["pool"] == "edge"
        entry = index_of(deployment).models[NAME]
        assert [(x.target, x.builder, x.runtime.package) for x in entry.libraries] == [
            (CUDA, None, "apache-tvm"),
            (CPU, "edge", "apache-tvm"),
        ]
        steps = [step.name for step in entry.steps]
        assert (steps.count("convert"), f"check {CPU} on edge" in steps) == (1, True)

        store = open_store(deployment.store, {"AWS_ENDPOINT_URL": deployment.hub.endpoint})
        store.delete([f"{entry.prefix}{CPU}.so"])
        state, states = ui.end_of(ui.trigger("modelkiln_models"))
        assert (state, states["tiny"], states[f"{NAME}.on.edge"]) == (
            "success",
            "skipped",
            "success",
        )
        assert len(deployment.builds()) == 3

        def examined():
            run = ui.trigger("modelkiln_models", doctor=True)
            state, _ = ui.end_of(run)
            found = ui.api(f"{run}/taskInstances/publish_index/xcomEntries/findings")["value"]
            return state, {f["subject"]: (f["state"], f["detail"]) for f in found}

        index = index_of(deployment)
        state, found = examined()
        assert (state, faults(found)) == ("success", {})
        assert {found[s][0] for s in ("pool edge", "pool modelkiln_gpus", "edge builder: pod")} == {
            "ok"
        }
        ui.api("pools/edge", "DELETE")
        state, found = examined()
        assert (state, list(faults(found))) == ("failed", ["pool edge"])
        assert (len(deployment.builds()), index_of(deployment)) == (3, index)


def test_a_container_that_cannot_start_gives_its_cause_and_holds_back_only_its_builders_models(
    deployment,
):
    tasks = task("HF://org/tiny", targets=CPU), task("HF://org/tiny", "both", targets=[ON_EDGE])
    outcomes = deployment.run(*tasks, KILN_RETRIES="0", **edge(image=cluster.PAUSE))
    (result, detail), other = outcomes["both"], outcomes["tiny"][0]
    assert (result, other, len(deployment.builds())) == ("failed", "built", 1)
    for words in ("did not start (StartError", "executable file not found", "the image of edge"):
        assert words in detail


def test_an_image_of_another_release_is_refused_before_any_build_and_by_the_doctor(deployment):
    other = {"KILN_WORKER_IMAGE": cluster.CHANGED_WORKER}
    cause = f"is from modelkiln {__version__}.post1, and the planner is {__version__}"
    with deployment.start(**other) as process:
        assert cause in process.communicate(timeout=900)[1]
    assert (process.returncode != 0, deployment.builds()) == (True, [])
    assert cause in faults(deployment.doctor(**other))["default builder: pod"]


def test_a_pod_whose_gpu_is_missing_fails_and_publishes_nothing(deployment):
    elsewhere = {"KILN_POD_TEMPLATE": deployment.template("/mnt"), "KILN_RETRIES": "0"}
    result, detail = deployment.run(**elsewhere)["tiny"]
    assert (result, index_of(deployment).models) == ("failed", {})
    assert "given a GPU, and sees none: NVIDIA's driver loads neither" in detail
    assert faults(deployment.doctor(**elsewhere)) == {"default builder: GPU": detail}


def test_a_pod_that_was_collected_is_judged_by_the_store_and_its_downloads_stay_on_the_claim(
    deployment, tmp_path
):
    (cache := tmp_path / "claim").mkdir()
    cache.chmod(0o777)
    terms = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    volume = terms | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(cache)}}
    claim = terms | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": "models"}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "models"}, "spec": spec}
        kubectl("apply", "--namespace=modelkiln", "--filename=-", input=json.dumps(item))

    with deployment.stalled() as reached:
        process = deployment.start(KILN_RETRIES="0", KILN_MODEL_CACHE_CLAIM="models")
        reached()
        (airflow,) = psutil.Process(process.pid).children()
        airflow.send_signal(signal.SIGSTOP)
    (pod,) = wait_for(lambda: deployment.builds("Succeeded"), "the pod's end")
    kubectl("delete", "pod", pod["metadata"]["name"], "--namespace=modelkiln")
    airflow.send_signal(signal.SIGCONT)
    assert deployment.finish(process)["tiny"][0] == "built"
    assert "The pod is gone, and the store has what it was to build" in deployment.logs()
    assert list(cache.rglob("model.safetensors"))


@pytest.mark.parametrize("platform", LABELS)
def test_each_values_file_finds_its_platforms_node(deployment, label, platform):
    label(LABELS[platform])
    values = yaml.safe_load((ROOT / "deploy" / "values" / f"{platform}.yaml").read_text())
    given = {item["name"]: item["value"] for item in values["env"]}
    ours = {name: deployment.environment[name] for name in given.keys() - {"KILN_NODE_SELECTOR"}}
    found = deployment.doctor(**given | ours, KILN_SCHEDULE_TIMEOUT="30")
    assert (faults(found), found["default builder: GPU"][1][:4]) == ({}, "sm70")
    assert [pod["spec"]["nodeSelector"] for pod in deployment.pods.values()] == [LABELS[platform]]


def test_the_doctor_names_each_thing_to_mend(deployment, tmp_path):
    deployment.hub.push("org/gated", write_model(tmp_path / "gated"), token=HF_TOKEN)
    wrong = servers.S3_KEYS | {
        "AWS_SECRET_ACCESS_KEY": "wrong",
        "AWS_ENDPOINT_URL": deployment.hub.endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_ENDPOINT": deployment.hub.url,
    }
    literals = (f"--from-literal={name}={value}" for name, value in wrong.items())
    kubectl(*"create secret generic wrong --namespace modelkiln".split(), *literals)
    on_typo = {"target": CUDA.replace("sm80", "sm90"), "builder": "typo"}
    gated = task("HF://org/gated", targets=[CUDA, ON_EDGE, on_typo])
    found = faults(
        deployment.doctor(
            gated,
            KILN_SECRET="wrong",
            KILN_SCHEDULE_TIMEOUT="20",
            **edge(node_selector={"kind": "nowhere"}),
        )
    )
    assert list(found) == [
        "default builder: reading the store",
        "default builder: models",
        "default builder: HF://org/gated",
        "edge builder: pod",
        "typo builder",
    ]
    assert "The credentials are wrong" in found["default builder: reading the store"]
    assert "org/gated is gated" in found["default builder: HF://org/gated"]
    assert "kind=nowhere" in found["edge builder: pod"]

    found = faults(deployment.doctor(KILN_NAMESPACE="airflow"))
    assert list(found) == ["namespace airflow", "default builder: pod"]
    assert "Airflow may not create pods, get pods" in found["namespace airflow"]
    assert "Kubernetes refused the pod (403)" in found["default builder: pod"]
