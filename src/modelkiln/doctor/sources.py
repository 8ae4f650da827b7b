"""Tries to read each model of a manifest."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from modelkiln.doctor.findings import Finding, problems, tried
from modelkiln.manifest.builds import Whereabouts
from modelkiln.settings import Settings
from modelkiln.source import open_model


def examine(models: Iterable[Whereabouts], settings: Settings) -> list[Finding]:
    """A finding for each model that cannot be read, and one for all the rest."""

    def read(where: Whereabouts) -> str:
        open_model(where, settings).require_access()  # which has read any adapter's config
        return "It can be read."

    def attempt(where: Whereabouts) -> Finding:
        return tried(
            f"{where.model} with {where.adapter}" if where.adapter else where.model,
            lambda: read(where),
        )

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(attempt, dict.fromkeys(models)))
    failed = problems(found)
    detail = f"{len(found) - len(failed)} of {len(found)} can be read."
    return [Finding(subject="models", state="problem" if failed else "ok", detail=detail), *failed]
