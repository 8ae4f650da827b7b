"""Shows broken manifests as Airflow import errors, while the DAGs of the others go on."""

from pathlib import Path

from modelkiln.airflow import check_manifests

check_manifests(Path(__file__).parents[1] / "include" / "manifests")
