"""The DAG on a real cluster, with only the permissions in deploy/rbac.yaml."""

import json
import signal

import psutil
import pytest

from modelkiln.backends import cubin
from modelkiln.store.index import read_index
from modelkiln.store.status import read_status
from support import (
    CPU,
    CUDA,
    cluster,
    kiln,
    open_store,
    servers,
    task,
    wait_for,
    write_manifest,
)
from support.adapters import train_lora
from support.cases import capitals, write_cases
from support.cluster import ctr, kubectl
from support.cluster.deployment import GPU, HF_TOKEN
from support.models import edit_tensors, shard_bytes, upload, write_model
from support.versions import key_pair

pytestmark = pytest.mark.cluster
HOSTILE = '{{ 7 * 6 }} $(HF_TOKEN) "q" ..%2F x.json'


def test_a_pod_delivers_a_real_model_bad_input_fails_once_and_a_rerun_starts_no_gpu_pod(
    deployment, tmp_path
):
    deployment.hub.push("org/smol", cluster.folder() / "smollm", token=HF_TOKEN)
    broken = write_model(tmp_path / "broken")
    edit_tensors(broken, lambda tensors: tensors["model.norm.weight"].fill(float("nan")))
    deployment.hub.push("org/broken", broken)
    real = task(
        "HF://org/smol",
        "smol",
        conv_template="chatml",
        quantization="q4f16_ft",
        destination="smol-model.json",
        calibration_text=HOSTILE,
        cases=str(write_cases(tmp_path / "capitals.jsonl", capitals(3))),  # which no pod can see
    )
    others = task("HF://org/broken", "broken", targets=CPU), task("HF://org/absent", "absent")
    # MinIO is plain HTTP here, from which a consumer takes nothing that is not signed.
    private, public = key_pair(tmp_path, "key")
    deployment.environment["KILN_SIGNING_KEY"] = str(private)
    outcomes = deployment.run(real, *others, KILN_QUALITY="true")
    assert outcomes["smol"] == ("built", f"new: make weights, {CUDA}, {CPU}")
    assert outcomes["broken"][0] == outcomes["absent"][0] == "failed"
    assert "model.norm.weight holds NaN" in outcomes["broken"][1]
    assert len(deployment.builds()) == 2

    for pod in deployment.builds():
        spec, container = pod["spec"], pod["spec"]["containers"][0]
        assert (spec["nodeName"], spec.get("nodeSelector")) == (cluster.NODE, None)
        assert pod["metadata"]["annotations"].items() >= {
            ("karpenter.sh/do-not-disrupt", "true"),
            ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
        }
        assert {"key": GPU, "operator": "Exists", "effect": "NoSchedule"} in spec["tolerations"]
        assert {"key": GPU, "operator": "Exists"} in spec["tolerations"]  # the template's
        assert spec["securityContext"]["supplementalGroups"] == [5555]
        assert container["resources"]["limits"].keys() == {
            GPU,
            "cpu",
            "memory",
            "ephemeral-storage",
        }
        assert (spec["securityContext"]["runAsNonRoot"], spec["automountServiceAccountToken"]) == (
            True,
            False,
        )
    (toolchain,) = [pod for pod in deployment.pods.values() if pod not in deployment.builds()]
    assert GPU not in toolchain["spec"]["containers"][0]["resources"]["limits"]
    assert toolchain["spec"]["activeDeadlineSeconds"] == 3600 + 600  # for its image, and to run

    output, s3 = tmp_path / "pulled", {"AWS_ENDPOINT_URL": deployment.hub.endpoint}
    entry = read_index(open_store(deployment.store, s3)).models["smol-model.json"]
    assert entry.libraries[0].not_run == "it is for an sm80 GPU, and this one is sm70"
    assert entry.checks.measured.kl > 0
    assert (entry.cases.total, entry.cases.source_passed > 0) == (3, True)
    kiln(
        "pull",
        "smol-model.json",
        "--store",
        deployment.store,
        "--output",
        output,
        "--target",
        CUDA,
        "--target",
        CPU,
        KILN_PUBLIC_KEY=public,
        **s3,
    )
    kiln("verify", output, KILN_PUBLIC_KEY=public)
    assert cubin.machine_code((output / f"{CUDA}.so").read_bytes()) == {80}
    assert (
        "Paris" in kiln("chat", output, "What is the capital of France?", "--max-tokens", 16).stdout
    )
    everything = (
        json.dumps(deployment.pods)
        + deployment.logs()
        + read_index(open_store(deployment.store, s3)).model_dump_json()
    )
    for secret in (HF_TOKEN, servers.S3_KEYS["AWS_SECRET_ACCESS_KEY"]):
        assert secret not in everything
    assert "{{" not in json.dumps(deployment.pods)

    deployment.pods.clear()
    assert deployment.run(real) == {"smol": ("reused", "up to date")}
    assert deployment.builds() == []
    write_cases(tmp_path / "capitals.jsonl", capitals(4))
    assert (deployment.run(real)["smol"][0], len(deployment.builds())) == ("checked", 1)
    checked = read_index(open_store(deployment.store, s3)).models["smol-model.json"]
    assert (checked.version, checked.cases.total) == (entry.version, 4)


def evict(name):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/modelkiln/pods/{name}/eviction"
    kubectl("create", f"--raw={path}", "--filename=-", input=json.dumps(eviction))


def delete(name):
    kubectl("delete", "pod", name, "--namespace=modelkiln", "--wait=false")


def test_a_pod_merges_an_adapter_into_a_model_that_both_lie_in_s3(
    deployment, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", deployment.hub.endpoint)
    train_lora(base := write_model(tmp_path / "base"), tmp_path / "adapter")
    model, adapter = (upload(f, f"s3://models/{f.name}") for f in (base, tmp_path / "adapter"))
    kiln("convert", tmp_path / "adapter", "--quantization=q4f16_1", "--output", tmp_path / "merged")
    assert deployment.run(task(model, adapter=adapter, targets=CPU))["tiny"][0] == "built"
    store = open_store(deployment.store)
    shard = read_index(store).models["tiny-q4f16_1-MLC"].prefix + "params_shard_0.bin"
    assert [store.read(shard).data] == shard_bytes(tmp_path / "merged")


def test_a_pod_keeps_an_adapter_from_s3_apart_and_another_replaces_only_that(
    deployment, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", deployment.hub.endpoint)
    model = upload(base := write_model(tmp_path / "base"), "s3://models/base")
    wanted = task(model, adapters={"support": "s3://models/support"}, targets=CPU)
    whys = []
    for seed in range(2):
        train_lora(base, tmp_path / "support", seed=seed)
        upload(tmp_path / "support", "s3://models/support")
        whys.append(deployment.run(wanted)["tiny"])
    assert whys == [
        ("built", f"new: make weights, {CPU}, adapter support"),
        ("built", f"adapter support changed: make adapter support; reuse weights, {CPU}"),
    ]


def test_a_pod_builds_a_draft_model_from_s3_into_its_models_version(
    deployment, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", deployment.hub.endpoint)
    draft = upload(write_model(tmp_path / "small"), "s3://models/small")
    wanted = task("HF://org/tiny", quantization="q0f16", draft=draft, targets=CPU)
    assert deployment.run(wanted)["tiny"] == ("built", f"new: make weights, {CPU}, draft")
    (entry,) = read_index(open_store(deployment.store)).models.values()
    assert f"draft-{CPU}.so" in {file.path for file in entry.files}
    assert len(deployment.builds()) == 1


def test_under_a_real_scheduler_a_deferred_task_keeps_its_gpu_slot_and_outlives_lost_pods(
    deployment,
):
    manifests = write_manifest(
        deployment.folder / "manifests", task("HF://org/tiny", targets=CPU)
    ).parent
    with servers.airflow_ui(manifests, deployment.environment | {"KILN_RETRIES": "2"}) as ui:
        task_path = "dags/modelkiln_models/dagRuns/~/taskInstances?task_id=tiny-q4f16_1-MLC"
        for number, lose in enumerate([delete, evict]):
            with deployment.stalled() as reached:
                wait_for(
                    lambda: ui.api("dags/modelkiln_models", "PATCH", is_paused=False), "the DAG"
                )
                reached()
                wait_for(
                    lambda: ui.api("pools/modelkiln_gpus")["deferred_slots"] == 1, "the deferral"
                )
                assert ui.api("pools/modelkiln_gpus")["open_slots"] == 0
                name = deployment.builds()[number]["metadata"]["name"]
                lose(name)
                wait_for(
                    lambda name=name: deployment.pods[name]["status"]["phase"] == "Failed",
                    "the pod's end",
                )
        assert ui.finished_run("modelkiln_models", 1)["state"] == "success"
        assert ui.api(task_path)["task_instances"][0]["try_number"] == len(deployment.builds()) == 3


def test_a_cleared_pod_builds_the_mended_entry_and_a_run_that_is_marked_failed_stays_so(deployment):
    def write(model):
        tiny = task(model, targets=CPU)
        return write_manifest(deployment.folder / "manifests", tiny, schedule=None).parent

    store = open_store(deployment.store, {"AWS_ENDPOINT_URL": deployment.hub.endpoint})
    with servers.airflow_ui(write("HF://org/typo"), deployment.environment) as ui:
        old, recent = (ui.trigger("modelkiln_models") for _ in range(2))
        assert [ui.end_of(run)[1]["tiny"] for run in (old, recent)] == ["failed"] * 2
        write("HF://org/tiny")
        ui.clear(recent, "tiny")
        assert ui.end_of(recent)[0] == "success"
        summary = ui.summary(recent)
        assert summary["outcomes"][0]["result"] == "built"
        assert 0 < summary["gpu_seconds"] < summary["seconds"]
        index = read_index(store)
        ui.clear(old, "tiny")
        assert (ui.end_of(old)[0], len(deployment.builds())) == ("success", 1)
        assert read_status(store, "models").builds["tiny-q4f16_1-MLC"].cause is None

        with deployment.stalled() as reached:
            run = ui.trigger("modelkiln_models", force=True)
            reached()
            wait_for(lambda: ui.tasks(run)["tiny"]["state"] == "deferred", "the deferral")
            ui.api(run, "PATCH", state="failed")
            deployment.require_no_pods()
        state, states = ui.end_of(run)
        assert (state, states["tiny"], read_index(store)) == ("failed", "failed", index)


def test_a_terminated_task_deletes_its_pod_and_is_no_success(deployment):
    with deployment.stalled() as reached:
        process = deployment.start(KILN_DEFERRABLE="false", KILN_RETRIES="0")
        reached()
        (runner,) = psutil.Process(process.pid).children()
        runner.send_signal(signal.SIGTERM)
        result, detail = deployment.finish(process)["tiny"]
    assert (result, "The task was terminated" in detail) == ("failed", True)


def test_out_of_memory_says_how_to_raise_it(deployment):
    result, detail = deployment.run(KILN_POD_MEMORY="48Mi", KILN_RETRIES="0")["tiny"]
    assert (result, "exit 137" in detail, "KILN_POD_MEMORY" in detail) == ("failed", True, True)


def test_with_no_free_gpu_the_pod_is_deleted_by_a_deadline(deployment):
    result, detail = deployment.run(KILN_GPUS="2", KILN_SCHEDULE_TIMEOUT="15", KILN_RETRIES="0")[
        "tiny"
    ]
    assert (
        result,
        "could not be scheduled in 15 s" in detail,
        f"Insufficient {GPU}" in detail and f"{GPU}=2" in detail,
    ) == ("failed", True, True)


def test_a_pod_that_hangs_is_ended_by_a_deadline(deployment):
    with deployment.stalled():
        result, detail = deployment.run(KILN_BUILD_TIMEOUT="8", KILN_RETRIES="0", KILN_GPUS="0")[
            "tiny"
        ]
    assert (result, "did not finish in 8 s" in detail) == ("failed", True)
    assert GPU not in deployment.builds()[0]["spec"]["containers"][0]["resources"]["limits"]


def test_an_image_that_changed_between_plan_and_build_is_refused_once(deployment):
    moving = "localhost/moving:test"
    ctr("images", "tag", cluster.WORKER, moving)
    with deployment.stalled(lambda request: "/api/" in request.path) as reached:
        process = deployment.start(KILN_WORKER_IMAGE=moving)
        reached()
        ctr("images", "tag", "--force", cluster.CHANGED_WORKER, moving)
    result, detail = deployment.finish(process)["tiny"]
    assert (result, "the image or installation changed" in detail) == ("failed", True)
    assert len(deployment.builds()) == 1
