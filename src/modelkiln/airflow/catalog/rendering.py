"""Templates, in which users' text stays text."""

import secrets
from datetime import datetime
from pathlib import Path
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from modelkiln._util import text
from modelkiln.client.describe import shown_answer
from modelkiln.store.records import now

PAGE_ROWS = 100
STATIC = Path(__file__).with_name("static")
_POLICY = (
    "default-src 'none'; style-src {0}; script-src {0}; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'self'"
)
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def _age(moment: datetime) -> str:
    seconds = (now() - moment).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit}"
    return "just now"


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters |= {"size": text.size, "age": _age, "answer": shown_answer}
_templates.globals["static"] = lambda name: (STATIC / name).read_text()


def paged(rows: list[Any], page: int) -> dict[str, Any]:
    pages = max(-(-len(rows) // PAGE_ROWS), 1)
    page = min(max(page, 1), pages)
    shown = rows[(page - 1) * PAGE_ROWS : page * PAGE_ROWS]
    return {"rows": shown, "matching": len(rows), "page": page, "pages": pages}


def render(
    template: str, status: int = 200, /, *, logged_out: bool = False, **values: Any
) -> HTMLResponse:
    """Render a page. For a logged-out user it inlines the style and script, which need a login."""
    nonce = secrets.token_urlsafe() if logged_out else None
    policy = _POLICY.format(f"'nonce-{nonce}'" if nonce else "'self'")
    page = _templates.get_template(template).render(values, logged_out=logged_out, nonce=nonce)
    return HTMLResponse(page, status, _HEADERS | {"Content-Security-Policy": policy})
