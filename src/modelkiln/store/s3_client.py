"""Makes the S3 client, from boto3's own settings and what an Airflow connection adds to them."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import boto3
import botocore.loaders
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import CredentialResolver, ProcessProvider
from pydantic import BaseModel

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

EXTRAS_VARIABLE = "_KILN_S3"
_OPTIONS = {
    "AWS_ACCESS_KEY_ID": "aws_access_key_id",
    "AWS_SECRET_ACCESS_KEY": "aws_secret_access_key",
    "AWS_SESSION_TOKEN": "aws_session_token",
    "AWS_ENDPOINT_URL": "endpoint_url",
    "AWS_DEFAULT_REGION": "region_name",
}
_LOADER = botocore.loaders.create_loader()


class Extras(BaseModel):
    """An Airflow connection's settings that boto3 has no variable for. A build inherits them."""

    verify: bool | str | None = None
    config: dict[str, Any] = {}
    keys_file: Path | None = None
    """A file of expiring keys in the format of a `credential_process`, which another renews."""


def _session(keys_file: Path | None) -> boto3.Session:
    """A new session, which sees the present environment. A shared loader parses S3's API once."""
    core = botocore.session.get_session()
    session = boto3.Session(botocore_session=core)
    core.register_component("data_loader", _LOADER)
    if keys_file:
        profiles = {"": {"credential_process": shlex.join(["cat", str(keys_file)])}}
        provider = ProcessProvider("", lambda: {"profiles": profiles})
        core.register_component("credential_provider", CredentialResolver([provider]))
    return session


def make_client(environment: Mapping[str, str], *, anonymous: bool) -> "S3Client":
    """Make an S3 client. Variables in `environment` override the process's own."""
    variables = {**os.environ, **environment}
    extras = Extras.model_validate_json(variables.get(EXTRAS_VARIABLE) or "{}")
    attempts = int(variables.get("AWS_MAX_ATTEMPTS") or 6)
    chosen: dict[str, Any] = {
        "retries": {"mode": "standard", "total_max_attempts": attempts},
        "connect_timeout": 10,
        "max_pool_connections": 32,
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
        **extras.config,
        # Content-MD5 covers the body, so signing need not read it once more.
        "s3": {"payload_signing_enabled": False, **(extras.config.get("s3") or {})},
    }
    if anonymous or chosen.get("signature_version") == "unsigned":
        chosen["signature_version"] = UNSIGNED
    options: dict[str, Any] = {v: environment[k] for k, v in _OPTIONS.items() if k in environment}
    session = _session(extras.keys_file)
    return session.client("s3", config=Config(**chosen), verify=extras.verify, **options)
