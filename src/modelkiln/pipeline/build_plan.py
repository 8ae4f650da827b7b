"""What `plan` hands to a build, and what the build hands back. Neither holds a secret."""

import base64
import binascii
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from typing_extensions import Self

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.store.records import Origin, Quality, Weights
from modelkiln.targets import CompilerName

_ENCODED = "base64:"
REPLY_BYTES = 4096
"""All that Kubernetes keeps of a container's last words."""
GPUS_VARIABLE, SECONDS_VARIABLE = "_KILN_GPUS", "_KILN_SECONDS"
"""What a pod was given, and how long it may run. The image of an earlier release ignores them."""


class Argument(BaseModel):
    """What a pod is told."""

    def encode(self) -> str:
        """As one argument, in which Jinja, a shell and Kubernetes' $(NAME) find nothing."""
        return _ENCODED + base64.urlsafe_b64encode(self.model_dump_json().encode()).decode()

    @classmethod
    def load(cls, argument: str) -> Self:
        try:
            if argument.startswith(_ENCODED):
                return cls.model_validate_json(
                    base64.urlsafe_b64decode(argument.removeprefix(_ENCODED))
                )
            return cls.model_validate_json(
                text.decode(sys.stdin.buffer.read(), "stdin")
                if argument == "-"
                else text.read_text(Path(argument), "job")
            )
        except (binascii.Error, ValidationError) as error:
            raise InputError(
                f"That is not a job ({str(error)[:200]}). Give a `job` from `kiln plan "
                "--json`, made "
                "by the same release of modelkiln."
            ) from None


class LibraryJob(BaseModel):
    target: str
    compiler: CompilerName
    key: str
    reuse: bool


class Job(Argument):
    spec: BuildSpec
    store: str
    commit: str
    pins: dict[str, Any] = {}
    origin: Origin | None = None
    fingerprint: str
    key: str
    replaces: str | None
    """The version that this key led to at planning, which a forced or mending build replaces."""
    weights: Weights
    reuse_weights: bool
    libraries: list[LibraryJob]
    measure: bool
    published_quality: Quality | None
    """What the gate's `max_regression` compares with."""
    published_rank: int = 0
    """How far the published weights were calibrated."""
    calibration_limit: float | None = None
    """The seconds that calibrating may take."""
    require_run: bool
    memory_bytes: int
    disk_bytes: int
    default_targets: bool = False
    """Whether nobody named its targets. It then adds one for its own GPU if it has none, and
    `require_run` asks only that this GPU's library has run."""
    reuse_parts: bool = True
    """Whether the library that it adds may be copied from an earlier version."""
    builder: str | None = None
    extends: str | None = None
    """For a named builder, the key of the version to which it adds its libraries."""

    def require_toolchain(self, fingerprint: str) -> None:
        if fingerprint != self.fingerprint:
            raise InputError(
                f"This build was planned for the toolchain {self.fingerprint}, and here is "
                f"{fingerprint}: the image or installation changed since. Start a new run, and "
                "pin the image by digest."
            )


class Reply(BaseModel):
    """A build's last words."""

    error: str | None = None
    version: str | None = None

    def write(self, path: Path) -> None:
        reply = self
        while len(reply.model_dump_json().encode()) > REPLY_BYTES and reply.error:
            reply = Reply(error=reply.error[: len(reply.error) * 3 // 4] + "...")
        path.write_text(reply.model_dump_json(), encoding="utf-8")

    @classmethod
    def parse(cls, words: str | None) -> "Reply":
        try:
            return cls.model_validate_json(words or "{}")
        except ValidationError:
            return cls()
