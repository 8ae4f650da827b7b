"""An Airflow DAG for each manifest in include/manifests."""

from pathlib import Path

from modelkiln.airflow import load_dags

globals().update(load_dags(Path(__file__).parents[1] / "include" / "manifests"))
