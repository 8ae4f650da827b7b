"""What the doctor reports."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from modelkiln.errors import KilnError


class Finding(BaseModel):
    subject: str
    state: Literal["ok", "warning", "problem", "not checked"]
    detail: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.state}. {self.detail}"


FINDINGS = TypeAdapter(list[Finding])


def tried(subject: str, attempt: Callable[[], str]) -> Finding:
    """The finding of `attempt`, which says what worked or raises what to mend."""
    try:
        return Finding(subject=subject, state="ok", detail=attempt())
    except KilnError as error:
        return Finding(subject=subject, state="problem", detail=str(error))


def about(party: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    return (f.model_copy(update={"subject": f"{party}: {f.subject}"}) for f in findings)


def problems(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.state == "problem"]


def within(findings: list[Finding], limit: int) -> bytes:
    """The findings as JSON of at most `limit` bytes. The longest details are cut first."""
    kept = [finding.model_copy() for finding in findings]
    while len(data := FINDINGS.dump_json(kept)) > limit:
        longest = max(kept, key=lambda finding: len(finding.detail))
        if len(longest.detail) < 20:
            kept.remove(next((f for f in kept if f.state != "problem"), kept[-1]))
        longest.detail = longest.detail[: len(longest.detail) * 3 // 4] + "..."
    return data
