"""Keeps a trigger from starting a whole scheduled run as well.

Triggering a paused DAG unpauses it, and Airflow then starts the last run that the pause missed.
No built-in timetable prevents that, and a task cannot see when its DAG was paused. So a scheduled
run stands down if it starts late, and someone has triggered the DAG since it was due.
"""

import time
from datetime import datetime, timedelta

from airflow.sdk import Context, Variable

from modelkiln.store.records import now

_LATE = timedelta(seconds=30)
_GRACE = timedelta(seconds=15)
"""For those who unpause first, and trigger with their next command."""


def stands_down(context: Context) -> bool:
    run, ti = context["dag_run"], context["ti"]
    # A task can count the runs that wait, and not ask when those that have ended were triggered.
    variable, started = f"{run.dag_id}.triggered_at", run.start_date or now()
    if ti.try_number > 1:
        return False
    if run.run_type != "scheduled":
        Variable.set(variable, started.isoformat(), "When the DAG was last run by hand.")
        return False
    if started - run.run_after < _LATE:
        return False
    if (last := Variable.get(variable, None)) and datetime.fromisoformat(last) > run.run_after:
        return True
    while not ti.get_dr_count(run.dag_id, states=["queued"]):
        if now() - started > _GRACE:
            return False
        time.sleep(2)
    return True
