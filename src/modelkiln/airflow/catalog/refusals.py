"""Turns every error into a page, which keeps the reason that the operator had typed."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from modelkiln.airflow.catalog.rendering import render
from modelkiln.errors import DecisionError, KilnError, OvertakenError, StoreError


class ForbiddenError(KilnError):
    """The user may not make this decision, or the form is not one that they were given."""

    def __init__(self, why: str) -> None:
        super().__init__(f"{why} Nothing was changed.")


_STATUSES = {ForbiddenError: 403, OvertakenError: 409, StoreError: 503, KilnError: 400}


def words(error: KilnError) -> str:
    return error.on_page if isinstance(error, DecisionError) else str(error)


async def _page(
    request: Request, status: int, problem: str, *, logged_out: bool = False
) -> HTMLResponse:
    return render(
        "refused.html",
        status,
        logged_out=logged_out,
        problems=[problem],
        name=request.query_params.get("name", ""),
        reason=(await request.form()).get("reason", "") if request.method == "POST" else "",
    )


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(KilnError)
    async def refused(request: Request, error: KilnError) -> HTMLResponse:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        return await _page(request, status, words(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> HTMLResponse:
        problem = "This link or form is incomplete or out of date. Nothing was changed."
        return await _page(request, 400, problem)

    # Airflow answers 401 to a missing or expired token, and 403 to one that it did not sign.
    @app.exception_handler(401)
    @app.exception_handler(403)
    async def logged_out(request: Request, error: HTTPException) -> HTMLResponse:
        problem = "Your Airflow session has ended. Nothing was changed."
        return await _page(request, error.status_code, problem, logged_out=True)
