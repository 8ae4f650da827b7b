"""Every error that modelkiln raises on purpose. A message names the cause and the next step."""

from collections.abc import Iterator
from contextlib import contextmanager


class KilnError(Exception):
    """A failure that another try may mend."""

    exit_code = 1


class InputError(KilnError):
    """Input that retrying cannot mend."""

    exit_code = 2


class ManifestError(InputError):
    """A manifest is invalid. The message lists every problem, one a line."""


class CheckError(InputError):
    """An artifact was built, and is not fit to publish."""


class OvertakenError(InputError):
    """What an operator decided about has changed since they looked."""


class DecisionError(InputError):
    """An operator's decision is refused. The next step differs between a shell and the page."""

    def __init__(self, cause: str, *, shell: str, page: str = "") -> None:
        super().__init__(f"{cause}\nNothing was changed. {shell}")
        self.on_page = f"{cause}\nNothing was changed. {page}".rstrip()


class StoreError(KilnError):
    """The store could not be read or written."""


class StoreAccessError(StoreError, InputError):
    """The store's address, credentials or content need a person's attention."""


class DeniedError(StoreAccessError):
    """The store refused a request. To those who may not list it, S3 does that for a missing key."""


class DamagedIndexError(StoreAccessError):
    """The index or its history is not as a writer left it."""


class MissingObjectError(StoreError):
    """The store has no object under a key."""


class CommitConflictError(StoreError):
    """A conditional write lost to another writer, and changed nothing."""


class CommitUnknownError(StoreError):
    """A conditional write got no reply, so it may or may not have happened."""


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put what an error of the block is about before its message."""
    try:
        yield
    except KilnError as error:
        error.args = (f"{subject}: {error}",)
        raise
