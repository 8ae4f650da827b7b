"""What a run changes for consumers, and when its version must wait for an operator instead."""

from collections.abc import Mapping

from pydantic import BaseModel

from modelkiln.cases.gate import CaseGate, hold_reason
from modelkiln.pipeline.drift import MAX_DRIFT, measure_drift
from modelkiln.store import Store
from modelkiln.store.case_records import CaseCounts
from modelkiln.store.pooling_records import Drift
from modelkiln.store.records import Library, Version
from modelkiln.targets import Target, task_in_words

Compilers = Mapping[str, str]
"""A version's targets, each with the name of its library's compiler."""


def compilers_of(version: Version | None) -> dict[str, str]:
    return {library.target: library.compiler for library in version.libraries} if version else {}


def must_still_run(libraries: list[Library], *, one_gpu: bool) -> list[Library]:
    """The libraries that KILN_REQUIRE_RUN objects to. With `one_gpu`, one GPU's run is enough."""
    enough = one_gpu and any(Target.parse(x.target).sm and not x.not_run for x in libraries)
    return [] if enough else [library for library in libraries if library.not_run]


class Policy(BaseModel):
    """What a build's version may do to consumers without an operator's approval."""

    may_be_degraded: bool = False
    may_withdraw: bool = True
    """Whether it may lack a target that is served. Only a task's own list of targets allows it."""
    cases: CaseGate | None = None
    max_drift: float = MAX_DRIFT

    def drift(self, store: Store, built: Version | None, served: Version | None) -> Drift | None:
        """How far a version's vectors are from those of the embedder that is served."""
        if not (built and served and served.version != built.version):
            return None
        are_embedders = built.task == served.task == "embedding"
        return measure_drift(store, built, served, self.max_drift) if are_embedders else None

    def counts(
        self, store: Store, built: Version | None, served: Version | None
    ) -> CaseCounts | None:
        """What a version made of the task's cases, beside the served one."""
        return self.cases.counts(store, built, served) if self.cases and built else None

    def objection(
        self,
        served: Version | None,
        targets: Compilers,
        built: Version | None,
        counts: CaseCounts | None,
        drift: Drift | None = None,
    ) -> str | None:
        """Why a version with those targets must be held, if it must. It may be yet to be built."""
        if built and built.degraded and not (self.may_be_degraded or _is_as_bad(served, built)):
            return "it is degraded"
        if drift and drift.obstacle:
            return f"it {drift}"
        if built and served and built.task != served.task:
            return f"it is {task_in_words(built.task)}, and {task_in_words(served.task)} is served"
        lacking = sorted(compilers_of(served).keys() - targets.keys())
        if lacking and not self.may_withdraw:
            return f"the builder cannot make {', '.join(lacking)}, which is served"
        return hold_reason(counts, built.version, served) if built else None


def _is_as_bad(served: Version | None, built: Version) -> bool:
    """Whether consumers have these very weights already, and they are known to be degraded."""
    return bool(served and served.degraded and served.weights.key == built.weights.key)


class Change(BaseModel):
    """Another version in the place of the served one."""

    replaces: str | None
    """The version that is served until then."""
    version: str | None
    """The new version. None until it is built."""
    added: list[str]
    withdrawn: list[str]
    held_because: str | None = None
    """Why the change takes place only once an operator promotes the version."""

    @classmethod
    def of(
        cls, served: Version | None, version: str | None, targets: Compilers, held: str | None
    ) -> "Change":
        before = compilers_of(served)
        return cls(
            replaces=served.version if served else None,
            version=version,
            added=_only_in(targets, before),
            withdrawn=_only_in(before, targets),
            held_because=held,
        )

    def describe(self, *, dry_run: bool) -> str:
        version = self.version or "a new version"
        if self.held_because:
            stays = f"{self.replaces} stays served" if self.replaces else "nothing is served"
            verb = "Would hold" if dry_run else "Holds"
            words = f"{verb} {version}, because {self.held_because}. Until it is promoted, {stays}."
        else:
            place = f"in place of {self.replaces}" if self.replaces else "as its first version"
            words = f"{'Would serve' if dry_run else 'Serves'} {version} {place}."
        lists = {"added": self.added, "withdrawn": self.withdrawn}
        moves = [f"Targets {verb}: {', '.join(found)}." for verb, found in lists.items() if found]
        return " ".join([words, *moves])


def _only_in(these: Compilers, those: Compilers) -> list[str]:
    """The targets that `those` lack, or have from another compiler, which is then named."""
    return [
        f"{target} ({compiler})" if target in those else target
        for target, compiler in these.items()
        if those.get(target) != compiler
    ]
