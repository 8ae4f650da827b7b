"""A model on the Hugging Face Hub, pinned to a commit."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from modelkiln._util import text
from modelkiln._util.machine import require_disk
from modelkiln._util.tensors import FileTensor
from modelkiln.errors import InputError, KilnError
from modelkiln.manifest import names
from modelkiln.source import checkpoint
from modelkiln.source.base import POOLING_FILE, Pins, Source

T = TypeVar("T")
log = logging.getLogger(__name__)
_DOWNLOADS = 4
_TOKEN = "set HF_TOKEN (in Airflow, the Hugging Face connection) to a token that can read it"
_WAITS, _LONGEST_WAIT = 5, 3600


def _has_digest(path: Path, listed: str | None) -> bool:
    """Whether a file has the Hub's digest for it: a SHA-256 if it is large, else Git's id."""
    expected = listed or (path.readlink().name if path.is_symlink() else "")
    if re.fullmatch(r"[0-9a-f]{64}", expected):
        return text.file_sha256(path) == expected
    if listed is None:
        return True  # a mirror that gives no digest
    data = path.read_bytes()
    blob = b"blob %d\0%s" % (len(data), data)
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest() == listed


def _is_used(name: str) -> bool:
    return "/" not in name or name == POOLING_FILE


class HubSource(Source):
    is_shared = True

    def __init__(self, model: str, revision: str | None) -> None:
        self.label = model
        self.repo = model.removeprefix(names.HUB_PREFIX)
        self._revision = revision
        ask = partial(hub.HfApi().model_info, revision=revision, files_metadata=True, timeout=60)
        info = self._request(ask)
        self._commit = str(info.sha)
        listed = [file for file in info.siblings or [] if _is_used(file.rfilename)]
        self._sizes = {file.rfilename: file.size for file in listed}
        self._digests = {f.rfilename: f.lfs.sha256 if f.lfs else f.blob_id for f in listed}
        self.files = frozenset(self._sizes)
        tags = (tag.partition(":") for tag in info.tags or [])
        licences = [value for key, _, value in tags if key == "license"]
        self.card = {
            "license": licences[:1],
            "base_model": getattr(info.card_data, "base_model", None),
        }
        self._verified: dict[str, Path] = {}

    @property
    def commit(self) -> str:
        return self._commit

    @property
    def pins(self) -> Pins:
        return {self.label: self.commit}

    def _request(self, ask: Callable[[str], T]) -> T:
        """Call `ask` with the repository, and wait for as long as the Hub's rate limit says."""
        repo, waits = self.repo, 0
        while True:
            try:
                return ask(repo)
            except Exception as error:
                seconds = _asked_wait(_response(error))
                if seconds is None or seconds > _LONGEST_WAIT or waits == _WAITS:
                    raise _explained(error, repo, self._revision) from error
            log.warning("The Hub limits requests, and asks to wait %.0f s for %s", seconds, repo)
            time.sleep(seconds)
            waits += 1

    def _cached(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.repo, name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def _download(self, name: str) -> None:
        ask = partial(hub.hf_hub_download, filename=name, revision=self.commit)
        for _ in range(2):  # the first may be a copy that went bad in the cache
            path = self._cached(name) or Path(str(self._request(ask)))
            if _has_digest(path, self._digests.get(name)):
                self._verified[name] = path
                return
            log.warning("%s of %s is damaged, and was removed from the cache", name, self.repo)
            path.resolve().unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        raise KilnError(
            f"{name} of {self.repo} arrived with another digest than the Hub gives for it, and was "
            "removed from the cache. Try again, and if it lasts, check the proxy or HF_ENDPOINT."
        )

    def fetch(self, names: Iterable[str]) -> Path:
        wanted = set(names) or self._verified.keys() or {min(self.small_files or self.used_files)}
        with disable_progress_bars(), ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(self._download, wanted - self._verified.keys()))
        return self._verified[name := min(wanted)].parents[name.count("/")]

    def size(self, name: str) -> int:
        if self._sizes[name] is None:  # some mirrors list no sizes
            self._sizes[name] = self._ask_size(name)
        return self._sizes[name] or 0

    def _ask_size(self, name: str) -> int | None:
        def ask(repo: str) -> int | None:
            return hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, revision=self.commit)).size

        return self._request(ask)

    def require_access(self) -> None:
        self._ask_size(min(self.weight_files))

    def header(self, name: str) -> dict[str, FileTensor] | None:
        if name in self._verified:
            return super().header(name)
        if not name.endswith(".safetensors"):
            return None

        def ask(repo: str) -> dict[str, object] | None:
            try:
                found = hub.parse_safetensors_file_metadata(repo, name, revision=self.commit)
            except hub_errors.SafetensorsParsingError:
                return None  # reading the whole file will name what is wrong with it
            return {key: vars(entry) for key, entry in found.tensors.items()}

        entries = self._request(ask)
        return None if entries is None else checkpoint.from_header(Path(name), entries)

    def make_room(self) -> None:
        needed = sum(self.size(name) for name in self.weight_files if not self._cached(name))
        advice = "Free some, or point HF_HOME at a larger disk."
        require_disk(Path(hub.constants.HF_HUB_CACHE), needed, advice)


def _response(error: BaseException | None) -> Any:
    """The Hub's own answer, which huggingface_hub may wrap in a complaint about the cache."""
    while error is not None and not isinstance(error, hub_errors.HfHubHTTPError):
        error = error.__cause__
    return error and error.response


def _asked_wait(response: Any) -> float | None:
    if response is None or response.status_code != 429:
        return None
    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", ""))
    except InvalidHeader:
        limit = parse_ratelimit_headers(response.headers)
        return limit.reset_in_seconds if limit else None


def _explained(error: Exception, repo: str, revision: str | None) -> KilnError:
    if isinstance(error, hub_errors.GatedRepoError):
        return InputError(
            f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, and {_TOKEN}."
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return InputError(f"{repo} has no revision {revision!r}. Correct or remove it.")
    response = _response(error)
    status = None if response is None else response.status_code
    if status in (401, 403, 404):
        cause = "refused access to" if status == 403 else "does not show"
        return InputError(
            f"The Hub {cause} {repo} (HTTP {status}). Check the name. If the model is gated or "
            f"private, {_TOKEN}."
        )
    if status == 429:
        seconds = _asked_wait(response)
        return KilnError(
            f"The Hub limits requests for {repo} (HTTP 429). Try again "
            f"{f'in {seconds:.0f} s' if seconds else 'later'}, or {_TOKEN}, for a higher limit."
        )
    cause = f"HTTP {status}" if status else f"{type(error).__name__}: {str(error)[:200]}"
    return KilnError(
        f"Could not fetch {repo} from the Hub ({cause}). Check the network, HF_ENDPOINT and the "
        "disk of the Hugging Face cache, and try again."
    )
