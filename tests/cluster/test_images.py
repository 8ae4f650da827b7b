"""The images, as buildah made them."""

import json

import pytest

from support import ROOT, cluster
from support.cluster import images

pytestmark = pytest.mark.cluster


def test_a_change_to_the_source_keeps_the_layer_of_the_dependencies():
    def layers(name):
        """The instruction that made each layer, and its digest."""
        image = json.loads(images.buildah("inspect", "--type=image", name))["OCIv1"]
        steps = [step.get("created_by") for step in image["history"] if not step.get("empty_layer")]
        return list(zip(steps, image["rootfs"]["diff_ids"], strict=True))

    old, new = layers(cluster.SECOND_WORKER), layers(cluster.CHANGED_WORKER)
    installs = {
        step: (step, digest) in old for step, digest in new if "pip install" in (step or "")
    }
    kept = [is_kept for step, is_kept in installs.items() if "/opt/kiln/bin/pip" in step]
    assert kept == [True, False]


@pytest.mark.parametrize(
    ("image", "home", "dags"),
    [
        (cluster.ON_APACHE, "/opt/airflow", "/opt/airflow/dags"),
        (cluster.ON_ASTRO, "/usr/local/airflow", "/mnt/bundle/dags"),
    ],
)
def test_the_airflow_image_imports_its_dags_and_plugin(image, home, dags):
    """On Astro, a DAG-only deploy puts dags/ somewhere else than the image's other folders."""
    script = f"""if True:
        import os
        from airflow.dag_processing.dagbag import DagBag
        from airflow.plugins_manager import get_fastapi_plugins
        bag = DagBag("{dags}")
        pages = [app["name"] for app in get_fastapi_plugins()[0]]
        print(os.environ["AIRFLOW_HOME"], bool(os.listdir("dags")))
        print(bag.import_errors, sorted(bag.dags), pages)
    """
    container = images.buildah("from", image).strip()
    options = ["--env=KILN_WORKER_IMAGE=worker", "--env=HOME=/tmp"]
    options.append(f"--volume={ROOT / 'dags'}:/mnt/bundle/dags:ro")
    output = images.buildah("run", *options, container, "python", "-c", script)
    assert output.splitlines()[-2:] == [
        f"{home} {image == cluster.ON_APACHE}",
        "{} ['modelkiln_current', 'modelkiln_delivery', 'modelkiln_open-assistant'] ['Models']",
    ]
