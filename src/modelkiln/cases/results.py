"""What became of each case, as a store keeps it: a summary, and a line for each with its text."""

import io
from collections.abc import Iterable, Iterator
from contextlib import closing

from pydantic import BaseModel, ValidationError

from modelkiln.cases.grading import Answer, faults
from modelkiln.cases.schema import Case
from modelkiln.manifest.chat import text_of
from modelkiln.store import Store, builds
from modelkiln.store.case_keys import summary_key
from modelkiln.store.records import Version
from modelkiln.store.transfer import DamagedObjectError
from modelkiln.store.wire import Record

PASSED, FAILED, NOT_ASKED = "1", "0", "-"
_SHOWN_CHARACTERS = 2000
_NAMED_FAILURES = 10


class Graded(BaseModel):
    answer: Answer
    faults: list[str]

    @classmethod
    def of(cls, answer: Answer | None, case: Case) -> "Graded | None":
        return cls(answer=answer, faults=faults(answer, case.expect)) if answer else None


def outcome(graded: Graded | None) -> str:
    if graded is None:
        return NOT_ASKED
    return FAILED if graded.faults else PASSED


def shown_prompt(case: Case) -> str:
    """A case's last message, cut to a length that a page can show."""
    whole = text_of(case.conversation[-1])
    return whole if len(whole) <= _SHOWN_CHARACTERS else f"{whole[:_SHOWN_CHARACTERS]}..."


class Result(BaseModel):
    """One case, with the version's answer and the source's."""

    id: str
    """The case's `id`, or else its file and line."""
    prompt: str
    required: bool
    request_key: str
    version: Graded | None
    source_key: str | None = None
    """A digest of all that decides the source's answer."""
    source: Graded | None = None


class CaseSummary(Record):
    """A version's results for one set of cases. It has no text of a file's cases but their ids."""

    outcomes: str = ""
    """A character for each case: 1 passed, 0 failed, and - was not asked."""
    source_outcomes: str = ""
    failed: list[str] = []
    """The ids of the first cases that failed."""
    prompt_failure: str | None = None
    """What is wrong with the first of the task's `prompts` that failed."""

    def add(self, result: Result) -> None:
        self.outcomes += outcome(result.version)
        self.source_outcomes += outcome(result.source)
        if outcome(result.version) == FAILED:
            self.failed = [*self.failed, result.id][:_NAMED_FAILURES]
            if result.required and not self.prompt_failure:
                self.prompt_failure = _prompt_failure(result)


def _prompt_failure(result: Result) -> str:
    assert result.version
    remedy = "Calibrate it, choose a finer quantization, or change the prompt's words."
    if result.source and result.source.faults:
        remedy = (
            f"The source fails too, with {result.source.answer.content[:300]!r}, so change the "
            "model or the prompt."
        )
    return (
        f"The answer to {result.prompt[:200]!r} {' and '.join(result.version.faults)}: "
        f"{result.version.answer.content[:300]!r}. {remedy}"
    )


def read_summary(store: Store, version: Version, digest: str) -> CaseSummary | None:
    return builds.read_record(
        store, summary_key(version.name, version.version, digest), CaseSummary
    )


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        whole, end, rest = (rest + chunk).rpartition(b"\n")
        yield from io.BytesIO(whole + end)
    if rest:
        yield rest


def read_results(store: Store, key: str) -> Iterator[Result]:
    with closing(store.stream(key)) as chunks:
        try:
            yield from map(Result.model_validate_json, _lines(chunks))
        except ValidationError:
            raise DamagedObjectError(
                f"{store.address}/{key} is damaged. To have the next run make it again, delete it "
                "with the .json beside it."
            ) from None
