"""What a version's cases must show for it to be published, and to be served unasked."""

from collections import Counter
from itertools import accumulate, pairwise

from pydantic import BaseModel

from modelkiln._util.statistics import mcnemar_p
from modelkiln._util.text import some
from modelkiln.cases.results import FAILED, NOT_ASKED, PASSED, CaseSummary, read_summary
from modelkiln.errors import CheckError
from modelkiln.store import Store
from modelkiln.store.case_keys import results_key
from modelkiln.store.case_records import CaseCounts, Paired, pass_rate_in_words
from modelkiln.store.records import Version

SIGNIFICANCE = 0.05
NO_LIBRARY = (
    "None of its libraries can run the cases on the default builder. Add a target that can, or "
    "remove the task's cases and prompts."
)


class CaseGate(BaseModel):
    """One task's cases, with its limits. The planner, the build and `publish` all apply it."""

    digest: str
    with_source: bool
    """Whether the source answers the cases too."""
    min_pass_rate: float | None
    significance: float
    adapters: dict[str, int] = {}
    """How many of the cases are each adapter's. They come last, in this order."""

    def summary(self, store: Store, version: Version) -> CaseSummary | None:
        """A version's results, if the store has all that are asked for."""
        found = read_summary(store, version, self.digest)
        if not (found and found.outcomes):
            return None
        asked = found.outcomes + (found.source_outcomes if self.with_source else "")
        return None if NOT_ASKED in asked else found

    def lacks_baseline(self, store: Store, version: Version, served: Version | None) -> bool:
        """Whether another version is served, and is yet to be asked these cases."""
        if served is None or served.version == version.version:
            return False
        return read_summary(store, served, self.digest) is None

    def require(self, version: Version, summary: CaseSummary) -> None:
        """Stop a version that fails one of the task's `prompts`, or too many of all its cases."""
        if summary.prompt_failure:
            raise CheckError(summary.prompt_failure)
        for adapter, part in self._parts(summary).items():
            self._require_pass_rate(version, summary, adapter, part)

    def _parts(self, summary: CaseSummary) -> dict[str | None, slice]:
        """Where the outcomes of the base's cases are, if it has any, and those of each adapter."""
        counts = self.adapters.values()
        ends = pairwise(accumulate([0, len(summary.outcomes) - sum(counts), *counts]))
        spans = zip([None, *self.adapters], ends, strict=True)
        return {name: slice(start, stop) for name, (start, stop) in spans if start < stop}

    def _require_pass_rate(
        self, version: Version, summary: CaseSummary, adapter: str | None, part: slice
    ) -> None:
        outcomes, of_source = summary.outcomes[part], summary.source_outcomes[part]
        passed, total = outcomes.count(PASSED), len(outcomes)
        if self.min_pass_rate is None or passed / total >= self.min_pass_rate:
            return
        source, remedy = "", "Calibrate it, choose a finer quantization"
        if NOT_ASKED not in of_source:
            source = f" The source passes {(theirs := of_source.count(PASSED)):,}."
            if theirs / total < self.min_pass_rate:
                remedy = "Change the model or its system message"
        first = summary.failed[summary.outcomes[: part.start].count(FAILED) :][: total - passed]
        named = f" The first to fail: {some(first)}." if first else ""
        subject = f"Its adapter {adapter}" if adapter else "It"
        raise CheckError(
            f"{subject} passes {pass_rate_in_words(passed, total)} of its cases, below "
            f"min_pass_rate {self.min_pass_rate:g}.{source}{named} The store has every answer in "
            f"{results_key(version.name, version.version, self.digest)}. {remedy}, or change the "
            "cases or the limit."
        )

    def counts(self, store: Store, version: Version, served: Version | None) -> CaseCounts | None:
        """What the index gets of a version's results. None if it lacks them.

        The base and each adapter are compared by themselves, so that none's gain hides a loss.
        """
        if (summary := self.summary(store, version)) is None:
            return None
        other = served if served and served.version != version.version else None
        baseline = read_summary(store, other, self.digest) if other else None

        def count(adapter: str | None, part: slice) -> CaseCounts:
            counts = self._count(summary.outcomes[part], summary.source_outcomes[part])
            if other and baseline:
                counts.against = self._pair(other, baseline.outcomes[part], summary.outcomes[part])
                counts.against.adapter = adapter
            return counts

        whole = count(None, slice(None))
        parts = {name: count(name, part) for name, part in self._parts(summary).items()}
        whole.adapters = {name: counts for name, counts in parts.items() if name}
        losses = (
            each.against for each in parts.values() if each.against and each.against.regressed
        )
        whole.against = next(losses, whole.against)
        return whole

    def _count(self, outcomes: str, of_source: str) -> CaseCounts:
        counts = CaseCounts(digest=self.digest, passed=outcomes.count(PASSED), total=len(outcomes))
        if NOT_ASKED not in of_source:
            pairs = Counter(zip(of_source, outcomes, strict=True))
            counts.source_passed = of_source.count(PASSED)
            counts.only_source_passed = pairs[PASSED, FAILED]
        return counts

    def _pair(self, served: Version, before: str, after: str) -> Paired:
        pairs = Counter(zip(before, after, strict=True))
        won, lost = pairs[FAILED, PASSED], pairs[PASSED, FAILED]
        return Paired(
            version=served.version,
            cases=len(after) - before.count(NOT_ASKED),
            won=won,
            lost=lost,
            regressed=lost > won and mcnemar_p(won, lost) < self.significance,
        )


def hold_reason(counts: CaseCounts | None, version: str, served: Version | None) -> str | None:
    """Why a version with these counts must wait for an operator, if it must."""
    if counts is None or served is None or served.version == version:
        return None
    if counts.against is None:
        return f"its cases are yet to be compared with those of {served.version}"
    return f"it {counts.against}" if counts.against.regressed else None
