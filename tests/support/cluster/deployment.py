"""Runs the DAG against the test cluster."""

import json
import os
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from support import (
    CPU,
    KILN,
    cluster,
    servers,
    task,
    wait_for,
    write_manifest,
)
from support.cluster import kubectl

HF_TOKEN = "hf_secret_token_of_the_test"
GPU = "nvidia.com/gpu"


class Deployment:
    """Airflow's side: it has no credentials but its connections. It also watches the pods."""

    def __init__(self, hub, folder, store):
        self.hub, self.folder, self.store, self.pods = hub, folder, store, {}
        s3 = {
            "conn_type": "aws",
            "login": servers.S3_KEYS["AWS_ACCESS_KEY_ID"],
            "password": servers.S3_KEYS["AWS_SECRET_ACCESS_KEY"],
            "extra": {"endpoint_url": hub.endpoint},
        }
        kube = {
            "conn_type": "kubernetes",
            "extra": {"kube_config_path": str(cluster.folder() / "airflow.json")},
        }
        self.environment = {
            k: v for k, v in os.environ.items() if k not in (*servers.S3_KEYS, "KILN_TARGETS")
        } | {
            "AIRFLOW_CONN_MODELKILN_S3": json.dumps(s3),
            "AIRFLOW_CONN_MODELKILN_HUGGINGFACE": json.dumps(
                {"conn_type": "generic", "password": HF_TOKEN}
            ),
            "AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps(kube),
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(folder / "hf"),
            "KILN_HOME": str(folder / "home"),
            "KILN_STORE": store,
            "KILN_WORKER_IMAGE": cluster.WORKER,
            "KILN_IMAGE_PULL_POLICY": "Never",
            "KILN_POD_TEMPLATE": self.template("/usr/local/nvidia/lib64"),
            "KILN_POD_CPUS": "1",
            "KILN_RETRIES": "1",
        }

    def template(self, driver):
        """Its pods have the driver in that folder, which is on no library path."""
        template = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "x"},
            "spec": {
                "containers": [
                    {"name": "base", "volumeMounts": [{"name": "driver", "mountPath": driver}]}
                ],
                "volumes": [{"name": "driver", "configMap": {"name": "driver"}}],
                # The one node has the GPUs' taint, so here the toolchain's pod must tolerate it.
                "tolerations": [{"key": GPU, "operator": "Exists"}],
                "terminationGracePeriodSeconds": 2,
                "securityContext": {"supplementalGroups": [5555]},
            },
        }
        path = self.folder / f"template-{Path(driver).name}.json"
        path.write_text(json.dumps(template))
        return str(path)

    def watch(self, stream):
        for line in stream:
            pod = json.loads(line)
            self.pods[pod["metadata"]["name"]] = pod

    def builds(self, phase=None):
        pods = [
            pod
            for pod in list(self.pods.values())
            if pod["spec"]["containers"][0]["args"][0] == "build"
        ]
        return [pod for pod in pods if phase in (None, pod["status"]["phase"])]

    def doctor(self, *tasks, **settings):
        """Each finding's state and detail, by its subject."""
        with self.start(*tasks, command="doctor", **settings) as process:
            output, errors = process.communicate(timeout=900)
        assert output, errors
        found = {f["subject"]: (f["state"], f["detail"]) for f in json.loads(output)}
        assert process.returncode == any(state == "problem" for state, _ in found.values())
        return found

    def start(self, *tasks, command="run", **settings):
        manifest = write_manifest(self.folder, *(tasks or [task("HF://org/tiny", targets=CPU)]))
        return subprocess.Popen(
            [*KILN, command, manifest, "--json"],
            env=self.environment | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        """Each build's result and detail, by its model_id."""
        with process:
            try:
                output, errors = process.communicate(timeout=900)
            finally:
                process.kill()
        assert output, errors
        outcomes = {
            o["name"].partition("-")[0]: (o["result"], o["detail"])
            for o in json.loads(output)["outcomes"]
        }
        assert process.returncode == any(result == "failed" for result, _ in outcomes.values())
        self.require_no_pods()
        return outcomes

    def require_no_pods(self):
        wait_for(
            lambda: not kubectl("get", "pods", "--namespace=modelkiln", "--output=name"),
            "the pods to go",
            90,
        )

    def run(self, *tasks, **settings):
        return self.finish(self.start(*tasks, **settings))

    def logs(self):
        return "".join(path.read_text() for path in sorted((self.folder / "home").rglob("*.log")))

    @contextmanager
    def stalled(
        self,
        applies=lambda r: (
            r.path.endswith("safetensors") and r.command == "GET" and "Range" not in r.headers
        ),
    ):
        """The Hub holds back a pod's download until the block ends. Yields a way to wait for it."""
        reached, release = threading.Event(), threading.Event()
        self.hub.fault = lambda request: (
            applies(request) and (reached.set() or release.wait(600)) and None
        )
        try:
            yield lambda: wait_for(reached.is_set, "a request to the Hub")
        finally:
            release.set()
            self.hub.fault = lambda request: None
