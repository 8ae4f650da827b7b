"""The tasks that run in Airflow's own workers."""

import logging
import subprocess
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from airflow.providers.standard.operators.branch import BaseBranchOperator
from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout
from pydantic import ImportString, TypeAdapter, ValidationError

from modelkiln._util.isolate import child_environment, module_command
from modelkiln._util.machine import scratch_folder
from modelkiln.airflow import handover
from modelkiln.airflow.connections import credentials
from modelkiln.errors import InputError, KilnError
from modelkiln.manifest import Manifest
from modelkiln.settings import Settings

log = logging.getLogger("modelkiln.progress")


class PlanOperator(BaseBranchOperator):
    """Skips the tasks that have nothing to do, so they take neither a worker nor a GPU slot."""

    def __init__(self, *, manifest: Manifest, settings: Settings, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.manifest, self.settings = manifest, settings

    def choose_branch(self, context: Context) -> list[str]:
        from modelkiln.backends.choose import local_toolchain
        from modelkiln.backends.toolchain import Toolchain
        from modelkiln.pipeline.plan import Options, make_plan
        from modelkiln.store import open_store

        ti, params = context["ti"], context["params"]
        with handover.reporting(context), credentials(self.settings, self.manifest.builds):
            try:
                switches = {key: params[key] for key in ("force", "dry_run", "prune")}
                options = Options(
                    only=params["models"] or [], targets=params["targets"] or [], **switches
                )
            except ValidationError as error:
                raise InputError(
                    f"This run's parameters are wrong: {error.errors()[0]['msg']}."
                ) from None
            if handover.TOOLCHAIN in self.upstream_task_ids:
                toolchain = Toolchain.load(
                    ti.xcom_pull(task_ids=handover.TOOLCHAIN, key=handover.REPLY),
                    "The worker image's reply",
                )
            else:
                toolchain = local_toolchain(self.settings)
            log.info("Planning %s", self.manifest.path.name)
            plan = make_plan(
                self.manifest, open_store(None, self.settings), toolchain, options, self.settings
            )
            passing = next((decision for decision in plan.decisions if decision.transient), None)
            if passing and ti.try_number <= ti.max_tries:
                raise KilnError(passing.why)
        follow = [handover.PUBLISH]
        for decision in plan.decisions:
            log.info("%s: %s (%s)", decision.name, decision.action, decision.why.partition(". ")[0])
            if decision.action != "reuse" and not options.dry_run:
                ti.xcom_push(handover.order_key(decision.name), decision.model_dump(mode="json"))
                follow.append(decision.name)
        ti.xcom_push(
            handover.PLAN, plan.model_dump(mode="json", exclude={"decisions": {"__all__": {"job"}}})
        )
        return follow


class LocalBuildOperator(BaseOperator):
    """Runs `kiln build` as a process of this machine."""

    _process: "subprocess.Popen[str] | None" = None

    def __init__(self, *, settings: Settings, **kwargs: Any) -> None:
        super().__init__(execution_timeout=timedelta(seconds=settings.build_timeout), **kwargs)
        self.settings = settings

    def execute(self, context: Context) -> None:
        with handover.reporting(context):
            job = handover.job_for(context, self.task_id)
            # The scratch folder is this task's, because a killed build cannot remove its own.
            with (
                credentials(self.settings, [job.spec]),
                scratch_folder(self.settings.scratch) as scratch,
            ):
                reply = scratch / "reply.json"
                try:
                    code = self._run(["build", job.encode(), "--reply", str(reply)], scratch)
                except AirflowTaskTimeout:
                    raise KilnError(
                        f"The build did not finish in {self.settings.build_timeout} s. If it is "
                        "only slow, raise KILN_BUILD_TIMEOUT."
                    ) from None
                handover.require_success(
                    "The build", code, reply.read_text("utf-8") if reply.exists() else None
                )

    def _run(self, arguments: list[str], scratch: Path) -> int:
        with subprocess.Popen(
            [*module_command("modelkiln"), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=child_environment() | {"KILN_SCRATCH": str(scratch)},
            text=True,
            errors="replace",
        ) as self._process:
            try:
                for line in self._process.stderr or ():
                    (log if line.startswith(self.task_id) else self.log).info("%s", line.rstrip())
            except BaseException:
                self._process.kill()
                raise
        return self._process.returncode

    def on_kill(self) -> None:
        if self._process:
            self._process.terminate()


class PublishOperator(BaseOperator):
    """Runs however the builds ended. It fails if any did, because a run takes its state."""

    def __init__(self, *, manifest: Manifest, settings: Settings, **kwargs: Any) -> None:
        super().__init__(trigger_rule="all_done", on_failure_callback=notify, **kwargs)
        self.manifest, self.settings = manifest, settings

    def execute(self, context: Context) -> None:
        from modelkiln.pipeline.plan import Plan
        from modelkiln.pipeline.publish import publish
        from modelkiln.store import open_store

        ti = context["ti"]
        with handover.reporting(context), credentials(self.settings):
            planned = ti.xcom_pull(task_ids=handover.PLAN, key=handover.PLAN)
            if planned is None:
                cause = handover.cause_of(context, handover.PLAN) or handover.cause_of(
                    context, handover.TOOLCHAIN
                )
                raise InputError(f"Nothing was planned. {cause or 'See the log of the plan task.'}")
            plan = Plan.model_validate(planned)
            attempted = [decision.name for decision in plan.decisions if decision.action == "build"]
            causes = {name: handover.cause_of(context, name) or "" for name in attempted}
            log.info("Publishing the index")
            specs = {build.name: build for build in self.manifest.builds}
            store = open_store(plan.store, self.settings)
            summary = publish(
                store, plan, specs, causes, context["run_id"], hold=self.settings.hold
            )
            ti.xcom_push(handover.SUMMARY, summary.model_dump(mode="json"))
            for outcome in summary.outcomes:
                self.log.info("%s", outcome)
            if summary.failures:
                raise InputError(str(summary))


class AnnounceOperator(BaseOperator):
    """Updates the index's asset if the index changed.

    Only a task that succeeds can do that, and `publish_index` fails when one model does.
    """

    def execute(self, context: Context) -> None:
        summary = context["ti"].xcom_pull(task_ids=handover.PUBLISH, key=handover.SUMMARY)
        if not (summary and summary["index_changed"]):
            raise AirflowSkipException("The index did not change.")
        context["outlet_events"][self.outlets[0]].extra = {"generation": summary["generation"]}


def notify(context: Context) -> None:
    settings = cast(PublishOperator, context["task"]).settings
    if settings.notifier:
        make: Any = TypeAdapter(ImportString).validate_python(settings.notifier)
        make(**settings.notifier_args)({**context, "summary": str(context.get("exception"))})
