"""The cases on which two versions differ, and those that one fails, with their answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from modelkiln._util.statistics import mcnemar_p
from modelkiln.cases.results import FAILED, PASSED, Result, outcome, read_results
from modelkiln.errors import DeniedError, MissingObjectError
from modelkiln.store import Store
from modelkiln.store.case_keys import results_key
from modelkiln.store.case_records import pass_rate_in_words
from modelkiln.store.records import Entry
from modelkiln.store.transfer import DamagedObjectError

Flip = tuple[Result, Result]
"""One case, with the old version and with the new."""
_UNREADABLE = (MissingObjectError, DeniedError, DamagedObjectError)
"""A consumer may not read results, and gc deletes them. A version is still shown without."""


@dataclass
class Comparison:
    """Two versions on the cases that both have answered."""

    total: int = 0
    old_passed: int = 0
    won: int = 0
    lost: int = 0
    first_won: list[Flip] = field(default_factory=list)
    first_lost: list[Flip] = field(default_factory=list)

    @property
    def new_passed(self) -> int:
        return self.old_passed + self.won - self.lost

    @property
    def p_value(self) -> float:
        return mcnemar_p(self.won, self.lost)

    @property
    def pass_rates(self) -> list[str]:
        """The old version's and the new one's, in words."""
        return [pass_rate_in_words(n, self.total) for n in (self.old_passed, self.new_passed)]

    def add(self, old: Result, new: Result, most: int) -> None:
        if not (old.version and new.version):
            return
        pair = outcome(old.version), outcome(new.version)
        self.total += 1
        self.old_passed += pair[0] == PASSED
        self.won += pair == (FAILED, PASSED)
        self.lost += pair == (PASSED, FAILED)
        kept = self.first_lost if pair[0] == PASSED else self.first_won
        if pair[0] != pair[1] and len(kept) < most:
            kept.append((old, new))

    def __str__(self) -> str:
        return (
            f"{self.lost:,} lost and {self.won:,} won, of {self.total:,} (p = {self.p_value:.2g})"
        )


def _results(store: Store, entry: Entry, digest: str) -> Iterator[Result]:
    return read_results(store, results_key(entry.name, entry.version, digest))


def compare_cases(store: Store, old: Entry, new: Entry, most: int) -> Comparison | None:
    """Pair two versions' results, and keep `most` of each kind of flip. None if none are shared."""
    for digest in dict.fromkeys(entry.cases.digest for entry in (new, old) if entry.cases):
        found = Comparison()
        try:
            for pair in zip(
                _results(store, old, digest), _results(store, new, digest), strict=False
            ):
                found.add(*pair, most)
        except _UNREADABLE:
            continue
        if found.total:
            return found
    return None


def failed_cases(store: Store, entry: Entry, most: int) -> list[Result]:
    """The first cases that a version fails, if its results can be read."""
    results = _results(store, entry, entry.cases.digest) if entry.cases else iter(())
    try:
        return list(islice((r for r in results if outcome(r.version) == FAILED), most))
    except _UNREADABLE:
        return []
