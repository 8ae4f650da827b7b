"""The Models page in Airflow's UI."""

from pathlib import Path

from modelkiln.airflow import plugin

ModelsPage = plugin(Path(__file__).parents[1] / "include" / "manifests")
