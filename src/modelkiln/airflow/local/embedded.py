"""An Airflow of our own, on SQLite, for `kiln run`. This side of it does not import Airflow."""

import json
import logging
import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from modelkiln._util.isolate import child_environment, describe_exit, module_command
from modelkiln.errors import InputError, KilnError
from modelkiln.manifest import Manifest
from modelkiln.settings import Settings
from modelkiln.store.records import new_version

log = logging.getLogger(__name__)
AIRFLOW = module_command("airflow")
MANIFEST_VARIABLE = "_KILN_MANIFEST"
_KEPT_LOGS = 50
_DAG_FILE = f"""\
import os, pathlib
from modelkiln.airflow.dag import build_dag
from modelkiln.manifest import load_manifest
from modelkiln.settings import load_settings
dag = build_dag(load_manifest(pathlib.Path(os.environ["{MANIFEST_VARIABLE}"])), load_settings())
"""


def environment(home: Path) -> dict[str, str]:
    """The embedded Airflow's variables. The user's own are left out, to spare their database."""
    inherited = {
        k: v
        for k, v in child_environment().items()
        if not k.startswith(("AIRFLOW__", "AIRFLOW_CONFIG"))
    }
    return inherited | {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "300",
        "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "False",
    }


def migrate(home: Path, output: IO[bytes]) -> None:
    if subprocess.run(
        [*AIRFLOW, "db", "migrate"],
        env=environment(home),
        stdout=output,
        stderr=output,
        check=False,
    ).returncode:
        raise KilnError(f"The embedded Airflow could not make its database. See {output.name}.")


def new_database(home: Path, output: IO[bytes], cache: Path) -> None:
    """Give `home` an empty database, copied from one that is migrated once for each Airflow."""
    try:
        empty = cache / f"airflow-{metadata.version('apache-airflow-core')}.db"
    except metadata.PackageNotFoundError:
        raise InputError(
            "This needs Airflow. In modelkiln's folder, run `pip install '.[airflow,build]'`."
        ) from None
    if not empty.exists():
        log.info("Preparing the embedded Airflow, once")
        empty.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=empty.parent) as folder:
            migrate(Path(folder).absolute(), output)
            with closing(sqlite3.connect(Path(folder, "airflow.db"))) as database:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            os.replace(Path(folder, "airflow.db"), empty)
    shutil.copyfile(empty, home / "airflow.db")


def deployed_pools() -> dict[str, Any] | None:
    """The pools of the Airflow that this shell is set up for, if there is one."""
    home = os.environ.get("AIRFLOW_HOME")
    if "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN" not in os.environ and not (
        home and Path(home, "airflow.cfg").exists()
    ):
        return None
    command = [*AIRFLOW, "pools", "list", "--output", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return None
    listed = json.loads(done.stdout.splitlines()[-1])
    return {p["pool"]: [int(p["slots"]), str(p["include_deferred"]) == "True"] for p in listed}


def _new_log(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("*.log"))[:-_KEPT_LOGS]:
        old.unlink(missing_ok=True)
    return folder / f"{new_version()}.log"


def run_dag(
    manifest: Manifest, store: str, conf: dict[str, Any], settings: Settings
) -> tuple[dict[str, Any], Path]:
    """Run the manifest's DAG to its end. Returns the run's summary, and Airflow's log.

    Each run has a database of its own, so several can run at once.
    """
    log_path = _new_log(settings.home / "runs")
    with (
        tempfile.TemporaryDirectory(prefix="kiln-airflow-") as folder,
        log_path.open("wb") as output,
    ):
        home = Path(folder)
        new_database(home, output, settings.cache)
        (home / "dags").mkdir()
        (home / "dags" / "airflow_dag.py").write_text(_DAG_FILE + "# An Airflow DAG.\n")
        variables = (
            {"KILN_RETRY_DELAY": "2"}
            | environment(home)
            | {"KILN_STORE": store, MANIFEST_VARIABLE: str(manifest.path)}
        )
        reading, writing = os.pipe()
        command = [
            *module_command("modelkiln.airflow.local.runner"),
            str(writing),
            json.dumps(conf),
        ]
        end: dict[str, Any] = {}
        with (
            subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
            ) as runner,
            os.fdopen(reading) as events,
        ):
            os.close(writing)
            try:
                for event in map(json.loads, events):
                    if "progress" in event:
                        log.info("%s", event["progress"])
                    else:
                        end = event
            except BaseException:
                runner.kill()
                raise
    if not end.get("summary"):
        cause = end.get("cause") or f"The embedded Airflow {describe_exit(runner.returncode)}."
        raise (InputError if end.get("lasting") else KilnError)(
            f"{cause}\nAirflow's log: {log_path}"
        )
    return end["summary"], log_path
