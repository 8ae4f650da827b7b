"""Asks the Hub: waits as long as it says when it is busy, and puts its refusals into words."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from modelkiln.errors import InputError, KilnError

T = TypeVar("T")
log = logging.getLogger(__name__)
_TOKEN = "set HF_TOKEN (in Airflow, the Hugging Face connection) to a token that can read it"
_WAITS, _LONGEST_WAIT = 5, 3600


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


def call(ask: Callable[[str], T], repo: str, revision: str | None) -> T:
    """`ask` is given the repository. `revision` is the one that the user named."""
    waits = 0
    while True:
        try:
            return ask(repo)
        except Exception as error:
            seconds = _asked_wait(_response(error))
            if seconds is None or seconds > _LONGEST_WAIT or waits == _WAITS:
                raise _explained(error, repo, revision) from error
        log.warning("The Hub limits requests, and asks to wait %.0f s for %s", seconds, repo)
        time.sleep(seconds)
        waits += 1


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
