import subprocess
import threading

import pytest

from support import cluster, cuda_emulator, open_store, servers
from support.cluster import BRIDGE, kubectl
from support.cluster.deployment import HF_TOKEN, Deployment
from support.models import write_model


@pytest.fixture(scope="session")
def outside(tmp_path_factory):
    """MinIO and the Hub's stand-in, where pods can reach them, the pods' Secret, and a driver."""
    with (
        servers.minio(tmp_path_factory.mktemp("minio"), BRIDGE) as endpoint,
        servers.Hub(BRIDGE) as hub,
    ):
        open_store("s3://models", {"AWS_ENDPOINT_URL": endpoint}).client.create_bucket(
            Bucket="models"
        )
        secret = servers.S3_KEYS | {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": HF_TOKEN,
        }
        file = tmp_path_factory.mktemp("secret") / "builder.env"
        file.write_text("".join(f"{name}={value}\n" for name, value in secret.items()))
        kubectl(
            *"create secret generic modelkiln-credentials --namespace modelkiln".split(),
            f"--from-env-file={file}",
        )
        # Its GPU is too old for any target, since the emulator would not have their kernels.
        cuda_emulator.build_driver(driver := tmp_path_factory.mktemp("driver"), sm=70)
        kubectl(
            *"create configmap driver --namespace modelkiln".split(),
            f"--from-file={driver / 'libcuda.so.1'}",
        )
        hub.push("org/tiny", write_model(tmp_path_factory.mktemp("tiny")))
        hub.endpoint = endpoint
        yield hub


@pytest.fixture
def deployment(outside, tmp_path):
    made = Deployment(outside, tmp_path, f"s3://models/{tmp_path.name}")
    command = [
        cluster.find_tool("kubectl"),
        f"--kubeconfig={cluster.folder() / 'admin.json'}",
        f"--cache-dir={tmp_path}",
        "get",
        "pods",
        "--namespace=modelkiln",
        "--watch",
        '--output=jsonpath={@}{"\\n"}',
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        thread = threading.Thread(target=made.watch, args=[watcher.stdout])
        thread.start()
        yield made
        watcher.kill()
        thread.join()
    try:
        made.require_no_pods()
    finally:  # a pod that stays would hold the GPU, and fail the tests that follow
        kubectl(*"delete pods --all --namespace=modelkiln --grace-period=0 --force".split())
