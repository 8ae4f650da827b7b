"""Credentials for the Airflow side, from Airflow's connections. Pods get theirs from a Secret."""

import json
import logging
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from modelkiln.manifest import BuildSpec
from modelkiln.settings import Settings
from modelkiln.store.records import now

log = logging.getLogger(__name__)
_RENEW_SECONDS = 30.0
_READ_AGAIN = timedelta(minutes=15, seconds=60)
"""boto3 looks for new keys a quarter of an hour before they expire, so in a minute."""


def _find(conn_id: str) -> Connection | None:
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        return None


@contextmanager
def _kept_fresh(keys: Any) -> Iterator[Path]:
    """Keep a role's keys renewed. They last an hour by default, and a build can take longer."""
    done = threading.Event()

    def write() -> None:
        current = keys.get_frozen_credentials()  # renews them ten minutes or more before their end
        told = {
            "Version": 1,
            "AccessKeyId": current.access_key,
            "SecretAccessKey": current.secret_key,
            "SessionToken": current.token,
            "Expiration": (now() + _READ_AGAIN).isoformat(),
        }
        path.with_suffix(".new").write_text(json.dumps(told))
        path.with_suffix(".new").replace(path)

    def renew() -> None:
        while not done.wait(_RENEW_SECONDS):
            try:
                write()
            except Exception as error:
                log.warning("The S3 connection's keys could not be renewed: %s", error)

    with tempfile.TemporaryDirectory(prefix="kiln-keys-") as folder:
        path, renewer = Path(folder, "keys.json"), threading.Thread(target=renew, daemon=True)
        write()
        renewer.start()
        try:
            yield path
        finally:
            done.set()
            renewer.join()


def s3_environment(
    settings: Settings, *, for_source: bool = False, during: ExitStack | None = None
) -> dict[str, str]:
    """boto3's variables for the store's connection. Keys are renewed until `during` ends."""
    wanted = for_source or settings.store.startswith("s3://")
    if not wanted or _find(settings.aws_conn_id) is None:
        return {}
    from airflow.providers.amazon.aws.hooks.s3 import S3Hook

    from modelkiln.store.s3_client import EXTRAS_VARIABLE, Extras

    hook = S3Hook(settings.aws_conn_id)
    session, given = hook.get_session(), hook.conn_config
    extras = Extras(verify=given.verify, config=given.extra_config.get("config_kwargs") or {})
    values = {
        "AWS_ENDPOINT_URL": given.get_service_endpoint_url("s3"),
        "AWS_DEFAULT_REGION": session.region_name,
    }
    if during and (given.role_arn or given.profile_name):
        extras.keys_file = during.enter_context(_kept_fresh(session.get_credentials()))
    elif given.aws_access_key_id or given.role_arn or given.profile_name:
        keys = hook.get_credentials()  # this also tells Airflow to mask them in logs
        values |= {
            "AWS_ACCESS_KEY_ID": keys.access_key,
            "AWS_SECRET_ACCESS_KEY": keys.secret_key,
            "AWS_SESSION_TOKEN": keys.token,
        }
    values[EXTRAS_VARIABLE] = extras.model_dump_json()
    return {name: value for name, value in values.items() if value}


@contextmanager
def credentials(settings: Settings, builds: Iterable[BuildSpec] = ()) -> Iterator[None]:
    """Put the connections into the environment, where boto3, the Hub and a local build look."""
    with ExitStack() as stack:
        for_source = any(build.reads_s3 for build in builds)
        values = s3_environment(settings, for_source=for_source, during=stack)
        before = dict(os.environ)
        if (hub := _find(settings.hf_conn_id)) and hub.password:
            values["HF_TOKEN"] = hub.password
        if "AWS_ACCESS_KEY_ID" in values:
            os.environ.pop("AWS_SESSION_TOKEN", None)
        os.environ.update(values)
        try:
            yield
        finally:
            for name in values.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)
