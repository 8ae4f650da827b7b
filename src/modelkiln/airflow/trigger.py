"""The trigger that waits for a build's pod."""

import asyncio
from collections.abc import AsyncIterator
from datetime import datetime, timezone
from typing import Any

from airflow.providers.cncf.kubernetes.triggers.pod import KubernetesPodTrigger
from airflow.triggers.base import TriggerEvent

SHORTEST_DEFERRAL_SECONDS = 30


class BuildPodTrigger(KubernetesPodTrigger):
    """Resumes a task no sooner than SHORTEST_DEFERRAL_SECONDS after it was deferred.

    A worker that exits after deferring is reported as a success of that try. If the task is queued
    or running again when the scheduler reads that report, Airflow 3.3 takes it for a state mismatch
    and fails the task (apache/airflow#66374). So the worker must have time to exit.
    """

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", super().serialize()[1]

    async def run(self) -> AsyncIterator[TriggerEvent]:
        async for event in super().run():
            waited = (datetime.now(timezone.utc) - self.trigger_start_time).total_seconds()
            # Until the event is sent, stopping the task must still delete its pod.
            self._fired_event = False
            await asyncio.sleep(SHORTEST_DEFERRAL_SECONDS - waited)
            self._fired_event = True
            yield event
