"""Tells apart the manifest files that share a name, so that each prunes only its own models.

A manifest without a `name` is called after its file, and many files are called delivery.json.
"""

import os
from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from pydantic import Field

from modelkiln.store.wire import Record


class Listing(Record):
    """The models of one manifest file, as its last run found them."""

    path: str = ""
    """The file's path, percent-encoded. Empty for a file that ran before paths were recorded."""
    deployment: str = ""
    """The address of its Airflow, since every deployment of one image has the same paths."""
    names: list[str]
    dropped: list[str] = Field(default_factory=list)
    """The names that it listed earlier, and that are still in the index."""

    @classmethod
    def of(cls, path: Path, deployment: str, names: list[str]) -> "Listing":
        # Links stay as they are: a deployment may point one at each new checkout.
        encoded = quote(os.fsencode(os.path.normpath(path.absolute())))
        return cls(path=encoded, deployment=deployment, names=names)

    def continues(self, earlier: "Listing") -> bool:
        """Whether `earlier` is of this file: at this path, or before the file moved here."""
        if earlier.path and earlier.deployment != self.deployment:
            return False
        if earlier.path == self.path:
            return True
        shares_a_model = not set(self.names).isdisjoint(earlier.names)
        return shares_a_model and not os.access(unquote_to_bytes(earlier.path), os.F_OK)


def namesakes_models(known: list[Listing], file: Listing) -> set[str]:
    """The names that other files of the same manifest name list."""
    return {name for other in known if not file.continues(other) for name in other.names}


def _ever_listed(known: list[Listing], file: Listing) -> set[str]:
    return {name for x in known if file.continues(x) for name in (*x.names, *x.dropped)}


def may_prune(known: list[Listing], file: Listing | None, names: list[str]) -> list[str]:
    """The names among `names` that the file was the last to list.

    `file` is None for a manifest that gives its `name`, which claims all that has that name.
    """
    if file is None:
        return names
    own = _ever_listed(known, file)
    return [name for name in names if name in own]


def updated(known: list[Listing], file: Listing, in_index: Collection[str]) -> list[Listing]:
    """The listings after a run of `file`. A name that two files list goes to the last to run."""
    listed, others = set(file.names), []
    for other in known:
        names = [name for name in other.names if name not in listed]
        dropped = [name for name in other.dropped if name in in_index and name not in listed]
        if (names or dropped) and not file.continues(other):
            others.append(other.model_copy(update={"names": names, "dropped": dropped}))
    dropped = sorted(_ever_listed(known, file).intersection(in_index) - listed)
    return [*others, file.model_copy(update={"dropped": dropped})]
