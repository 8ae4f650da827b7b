"""The pods that Airflow would ask for. Airflow configures itself on import, so it runs apart."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from support import task, write_manifest

pytestmark = pytest.mark.xdist_group("pod_template")
PODS = """
import json, os, sys
from unittest.mock import MagicMock, patch
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from kubernetes.client import ApiClient
from modelkiln.airflow import load_dags

def show(self, context):
    sys.exit(ApiClient().sanitize_for_serialization(self.build_pod_request_obj(dry_run=True).spec))

KubernetesPodOperator.execute, found = show, {}
for name, settings in json.load(sys.stdin).items():
    with patch.dict(os.environ, settings):
        (dag,) = load_dags(sys.argv[1]).values()
        params = {"models": [], "doctor": name != "toolchain"}
        try:
            dag.get_task("toolchain").execute({"params": params, "ti": MagicMock()})
        except BaseException as ending:
            found[name] = ending.args[0]
print(json.dumps(found))
"""
TEMPLATE = """
spec:
  tolerations: [{key: dedicated, value: models, effect: NoSchedule}]
  nodeSelector: {team: models, gpu: any}
  securityContext: {supplementalGroups: [5555], runAsUser: 1234}
  containers:
    - {name: proxy, image: proxy}
    - name: base
      securityContext: {capabilities: {add: [NET_BIND_SERVICE]}}
      resources: {limits: {rdma/hca: "1", cpu: "99"}}
"""
BAD = {
    "missing": (None, "Cannot read the pod template"),
    "misspelt": (TEMPLATE.replace("runAsUser", "runasUser"), "spec.securityContext.runasUser"),
    "indented": (TEMPLATE.replace("  nodeSelector", "nodeSelector", 1), "is not a pod template"),
    "a list": ("- spec", "is not a pod template"),
}


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")

    def settings(name, text, encoding="utf-8", **selector):
        if text is not None:
            (folder / name).write_text(text, encoding)
        return {"KILN_POD_TEMPLATE": str(folder / name), "KILN_NODE_SELECTOR": json.dumps(selector)}

    arm = {"kubernetes.io/arch": "arm64"}
    cases = {name: settings(name, text) for name, (text, _) in BAD.items()} | {
        "build": settings("yaml", TEMPLATE, gpu="l4"),
        "json": settings("json", json.dumps(yaml.safe_load(TEMPLATE)), "utf-16", gpu="l4"),
        "toolchain": settings("yaml", TEMPLATE, gpu="l4", **arm),
        "jetson": settings("yaml", TEMPLATE, **arm),
        "none": {},
        "no gpu": {"KILN_GPUS": "0"},
    }
    done = subprocess.run(
        [sys.executable, "-c", PODS, write_manifest(folder / "manifests", task()).parent],
        env=os.environ | {"KILN_WORKER_IMAGE": "worker"},
        input=json.dumps(cases),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_pod_has_what_the_template_and_the_settings_each_give(pods):
    pod = pods["build"]
    assert [each["key"] for each in pod["tolerations"]] == ["dedicated", "nvidia.com/gpu"]
    assert pod["nodeSelector"] == {"team": "models", "gpu": "l4"}
    wanted = {"supplementalGroups": [5555], "runAsUser": 1234, "runAsNonRoot": True}
    assert pod["securityContext"].items() >= wanted.items()
    base, proxy = pod["containers"]
    assert (base["image"], proxy) == ("worker", {"name": "proxy", "image": "proxy"})
    assert base["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"add": ["NET_BIND_SERVICE"], "drop": ["ALL"]},
    }
    assert base["resources"]["limits"].items() >= {("rdma/hca", "1"), ("cpu", "4")}
    assert pods["json"] == pod
    assert pods["toolchain"]["nodeSelector"].keys() == {"team", "gpu", "kubernetes.io/arch"}


def test_a_pod_that_may_be_on_a_jetson_is_in_the_video_group(pods):
    names = "none", "jetson", "no gpu", "toolchain"
    groups = [pods[name]["securityContext"]["supplementalGroups"] for name in names]
    assert groups == [[44], [5555, 44], [], [5555]]


@pytest.mark.parametrize("name", BAD)
def test_a_template_that_would_not_apply_whole_is_refused(pods, name):
    assert BAD[name][1] in pods[name]
