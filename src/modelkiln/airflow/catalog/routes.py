"""The page's routes. Airflow leaves a plugin's routes open, so every one here demands a user."""

import shlex
from collections import Counter
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlencode

from fastapi import Depends, FastAPI
from fastapi.responses import FileResponse, HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from modelkiln._util import text
from modelkiln.airflow.catalog.listing import SORTS, STATES, Catalog, Row, load_catalog, ordered
from modelkiln.client.commands import serve_commands
from modelkiln.errors import KilnError
from modelkiln.settings import Settings
from modelkiln.store import Store, history, open_store
from modelkiln.store.records import Entry, now

PAGE_ROWS = 100
_HISTORY_DEPTH = 50
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _age(moment: datetime) -> str:
    seconds = (now() - moment).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit}"
    return "just now"


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters |= {"size": text.size, "age": _age}


def _render(template: str, status: int = 200, **values: Any) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), status, _HEADERS)


def _connect(settings: Settings) -> Store:
    from modelkiln.airflow.connections import s3_environment

    # Someone is waiting for the page, so a store that is down is not retried for long.
    return open_store(None, settings, s3_environment(settings) | {"AWS_MAX_ATTEMPTS": "2"})


def make_app(manifests: Path, settings: Settings) -> FastAPI:
    from airflow.api_fastapi.core_api.security import get_user

    app = FastAPI(dependencies=[Depends(get_user)], openapi_url=None)
    connect = partial(_connect, settings)

    @app.get("/")
    def models(
        q: str = "", state: str = "", sort: str = "state", order: str = "asc", page: int = 1
    ) -> HTMLResponse:
        catalog = load_catalog(manifests, connect)
        query = {"q": q, "state": state, "sort": sort if sort in SORTS else "state", "order": order}
        rows = [row for row in catalog.rows if row.matches(q) and state in ("", row.state)]
        rows = ordered(rows, query["sort"], descending=order == "desc")
        pages = max(-(-len(rows) // PAGE_ROWS), 1)
        page = min(max(page, 1), pages)
        counts = Counter(row.state for row in catalog.rows)
        return _render(
            "models.html",
            catalog=catalog,
            rows=rows[(page - 1) * PAGE_ROWS : page * PAGE_ROWS],
            matching=len(rows),
            counts={name: counts[name] for name in STATES if counts[name] or name == state},
            query=query,
            page=page,
            pages=pages,
            link=lambda **changes: "?" + urlencode(query | changes),
        )

    @app.get("/model")
    def model(name: str = "", manifest: str = "") -> HTMLResponse:
        catalog = load_catalog(manifests, connect)
        row = next(
            (r for r in catalog.rows if r.name == name and manifest in ("", r.manifest)), None
        )
        if row is None:
            return _render("absent.html", 404, catalog=catalog, name=name)
        return _render("model.html", catalog=catalog, row=row, **_details(catalog, row))

    @app.get("/static/{name}")
    def static(name: Literal["page.css", "page.js"]) -> FileResponse:
        return FileResponse(Path(__file__).with_name("static") / name)

    return app


def _details(catalog: Catalog, row: Row) -> dict[str, Any]:
    entry, store, index = row.entry, catalog.store, catalog.index
    details: dict[str, Any] = {"history": [], "points": [], "commands": {}, "held": None}
    if store is None or index is None:
        return details
    details["held"] = index.held.get(row.name)
    try:
        details["history"] = [
            c for c in islice(history.changes(store, index, row.name), _HISTORY_DEPTH) if c.versions
        ]
    except KilnError as error:
        catalog.problems.append(f"The history cannot be read. {error}")
    if entry:
        folder = Path(entry.name)
        pull = ["kiln", "pull", entry.name, "--store", store.address, "--output", str(folder)]
        for library in entry.libraries:
            fetch = {"Pull it:": shlex.join([*pull, "--target", library.target])}
            details["commands"][library.target] = fetch | serve_commands(folder, entry, library)
        details["points"] = _points([e for e in index.models.values() if _is_like(e, entry)])
    return details


def _is_like(one: Entry, other: Entry) -> bool:
    """Whether both were measured against one source, in one way."""
    ours, theirs = one.checks.measured, other.checks.measured
    same = (one.source.model, one.weights.commit) == (other.source.model, other.weights.commit)
    return same and ours is not None and theirs is not None and ours.is_like(theirs)


def _points(entries: list[Entry]) -> list[dict[str, Any]]:
    """Each measured quantization of one source, with its place on both axes from 0 to 1."""
    measured = [
        (e, quality.kl)
        for e in sorted(entries, key=lambda e: e.size)
        if (quality := e.checks.measured)
    ]
    largest, worst = (
        max((e.size for e, _ in measured), default=1),
        max((kl for _, kl in measured), default=1),
    )
    return [
        {"entry": e, "kl": kl, "x": e.size / largest, "y": kl / (worst or 1)} for e, kl in measured
    ]
