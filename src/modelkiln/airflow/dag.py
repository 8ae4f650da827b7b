"""A manifest as a DAG."""

import os
from datetime import datetime, timedelta, timezone
from typing import Any
from urllib.parse import quote

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, BaseOperator, Param, chain

from modelkiln.airflow import xcom
from modelkiln.airflow.operators import (
    AnnounceOperator,
    LocalBuildOperator,
    PlanOperator,
    PublishOperator,
)
from modelkiln.manifest import Manifest
from modelkiln.settings import Settings
from modelkiln.store import store_address


def index_asset(store: str) -> Asset:
    address = store_address(store)
    uri = f"{address if '://' in address else 'file://' + address}/index.json"
    # Airflow takes only ASCII. What is ASCII stays, since other DAGs are scheduled on it.
    return Asset(quote(os.fsencode(uri), safe=bytes(range(128))), group="modelkiln")


def _params(manifest: Manifest) -> dict[str, Any]:
    def switch(title: str, description: str) -> Param:
        return Param(False, type="boolean", title=title, description=description)

    def words(title: str, description: str, **more: Any) -> Param:
        return Param([], type=["array", "null"], title=title, description=description, **more)

    models = list(dict.fromkeys(build.model_id for build in manifest.builds))
    return {
        "models": words("Models", "Leave empty for all of them.", examples=models),
        "force": switch("Force", "Build even what is up to date."),
        "dry_run": switch(
            "Dry run", "Change nothing. The log of publish_index lists what would happen."
        ),
        "prune": switch("Prune", "Remove from the index what the manifest no longer has."),
        "doctor": switch(
            "Doctor",
            "Build nothing. Try the store, the models, the pools and a pod on each builder. The "
            "log of publish_index says what to mend.",
        ),
        "targets": words(
            "Targets",
            "Build these, one a line, in place of the manifest's. Those that are served stay.",
            items={"type": "string"},
        ),
    }


def build_dag(manifest: Manifest, settings: Settings) -> DAG:
    with DAG(
        manifest.dag_id,
        description="Converts, compiles, checks and publishes the models of one manifest.",
        schedule=manifest.schedule,
        start_date=datetime(2026, 1, 1, tzinfo=timezone.utc),
        catchup=False,
        auto_register=False,
        max_active_runs=1,
        tags={"modelkiln"},
        default_args={
            "retries": settings.retries,
            "retry_delay": timedelta(seconds=settings.retry_delay),
        },
    ) as dag:
        # A builder that cannot be asked holds back only the models that need it.
        plan = PlanOperator(
            task_id=xcom.PLAN, manifest=manifest, settings=settings, trigger_rule="all_done"
        )
        publish = PublishOperator(task_id=xcom.PUBLISH, manifest=manifest, settings=settings)
        rows = _build_tasks(manifest, settings, plan)
        for row in rows:
            chain(*row)
        builds = [task for row in rows for task in row]
        plan.set_downstream([*builds, publish])
        publish.set_upstream(builds)
        # Not a teardown: while one is pending, Airflow lets a run that is marked failed end green.
        announce = AnnounceOperator(
            task_id=xcom.ANNOUNCE,
            outlets=[index_asset(settings.store)],
            trigger_rule="all_done",
        )
        # A run takes the state of its last tasks, and through this one that of publish_index.
        publish.set_downstream([announce, EmptyOperator(task_id=xcom.SUCCEEDED)])
    # Added last: each new task would copy them, and the list of models grows with the tasks.
    dag.params.update(_params(manifest))
    return dag


def _build_tasks(
    manifest: Manifest, settings: Settings, plan: BaseOperator
) -> list[list[BaseOperator]]:
    """For each build, its task on the default builder and then on each that its targets name."""

    def task(model: str, builder: str | None) -> BaseOperator:
        common: dict[str, Any] = {"manifest": manifest, "settings": settings}
        if not (builder or settings.worker_image):
            return LocalBuildOperator(task_id=model, **common)
        from modelkiln.airflow.pods import BuildPodOperator

        if pool := settings.pool_of(builder):
            common |= {"pool": pool[0], "pool_slots": pool[1]}
        if builder:  # the task before it is skipped where its part is done
            common["trigger_rule"] = "none_failed"
        task_id = xcom.task_of(model, builder)
        return BuildPodOperator(task_id=task_id, model=model, builder=builder, **common)

    for builder in xcom.pod_builders(manifest.builds, settings):
        from modelkiln.airflow.pods import ToolchainPodOperator

        task_id = xcom.task_of(xcom.TOOLCHAIN, builder)
        plan.set_upstream(
            ToolchainPodOperator(
                task_id=task_id, manifest=manifest, settings=settings, builder=builder
            )
        )
    return [
        [task(b.name, n) for n in (None, *filter(None, xcom.pod_builders([b], settings)))]
        for b in manifest.builds
    ]
