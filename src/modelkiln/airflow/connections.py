"""Credentials for the Airflow side, from Airflow's connections. Pods get theirs from a Secret."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from modelkiln.manifest import BuildSpec
from modelkiln.settings import Settings


def _find(conn_id: str) -> Connection | None:
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        return None


def s3_environment(settings: Settings, *, for_source: bool = False) -> dict[str, str]:
    wanted = for_source or settings.store.startswith("s3://")
    if not wanted or _find(settings.aws_conn_id) is None:
        return {}
    from airflow.providers.amazon.aws.hooks.s3 import S3Hook

    hook = S3Hook(settings.aws_conn_id)
    session = hook.get_session()
    values = {
        "AWS_ENDPOINT_URL": hook.conn_config.get_service_endpoint_url("s3"),
        "AWS_DEFAULT_REGION": session.region_name,
    }
    if (
        hook.conn_config.aws_access_key_id
        or hook.conn_config.role_arn
        or hook.conn_config.profile_name
    ):
        keys = hook.get_credentials()  # this also tells Airflow to mask them in logs
        values |= {
            "AWS_ACCESS_KEY_ID": keys.access_key,
            "AWS_SECRET_ACCESS_KEY": keys.secret_key,
            "AWS_SESSION_TOKEN": keys.token,
        }
    return {name: value for name, value in values.items() if value}


@contextmanager
def credentials(settings: Settings, builds: Iterable[BuildSpec] = ()) -> Iterator[None]:
    """Put the connections into the environment, where boto3, the Hub and a local build look."""
    values = s3_environment(settings, for_source=any(build.reads_s3 for build in builds))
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
