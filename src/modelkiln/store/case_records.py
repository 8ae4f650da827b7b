"""The wire format of what the index has of a task's cases."""

from pydantic import NonNegativeInt, PositiveInt

from modelkiln._util.statistics import mcnemar_p, wilson_interval
from modelkiln.store.wire import Name, Record


class Paired(Record):
    """A version's cases beside those of the version that was served when it was offered."""

    version: Name
    cases: int
    """How many cases both have answered."""
    won: int
    lost: int
    regressed: bool
    """Whether the loss is significant."""
    adapter: str | None = None
    """The adapter whose cases these are, if only its own are counted."""

    def __str__(self) -> str:
        whose = f" of the adapter {self.adapter}" if self.adapter else ""
        return (
            f"lost {self.lost:,} and won {self.won:,} of {self.cases:,} cases{whose} against "
            f"{self.version} (p = {mcnemar_p(self.won, self.lost):.2g})"
        )


def pass_rate_in_words(passed: int, total: int) -> str:
    low, high = wilson_interval(passed, total)
    return (
        f"{passed:,} of {total:,}, or {passed / total:.1%} (95% interval {low:.1%} to {high:.1%})"
    )


class CaseCounts(Record):
    """All that the index has of a task's cases."""

    digest: str
    """What names the cases. Counts can be compared only if they have the same."""
    passed: NonNegativeInt
    total: PositiveInt
    source_passed: int | None = None
    """null if the source was not run."""
    only_source_passed: int | None = None
    """How many the source passes and this version fails."""
    against: Paired | None = None
    """If the base's cases or one adapter's regressed, it counts only those."""
    adapters: dict[str, "CaseCounts"] = {}
    """Each adapter's share of the counts."""

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.passed, self.total)

    def __str__(self) -> str:
        return pass_rate_in_words(self.passed, self.total)
