"""The page's buttons. Each leads to a form that shows what will happen, and asks for a reason."""

import hmac
from collections.abc import Callable
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Form, Header, Query, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel

from modelkiln.airflow.catalog import server
from modelkiln.airflow.catalog.rendering import render
from modelkiln.client.describe import compare, describe
from modelkiln.errors import InputError
from modelkiln.store import Store, desk, rollouts
from modelkiln.store.history import find_version
from modelkiln.store.index import read_generation, read_index
from modelkiln.store.records import MAX_REASON, Author, Entry, Index
from modelkiln.store.releases import owner


class Decision(BaseModel):
    action: Literal["promote", "reject", "hold", "rollback", "rollout", "recall"]
    name: str
    served: str = ""
    held: str = ""
    pinned: bool = False
    rolling: str = ""
    to: str = ""
    """The version that a rollout gives out, or that a rollback serves. The form fills it in."""

    @property
    def seen(self) -> desk.Standing:
        """What was on the screen."""
        return desk.Standing(
            self.served or None, self.held or None, self.pinned, self.rolling or None
        )


def _forbidden(why: str, decision: Decision) -> HTMLResponse:
    return render("refused.html", 403, problems=[f"{why} Nothing was changed."], name=decision.name)


def _refusal(user: Any, index: Index, decision: Decision) -> HTMLResponse | None:
    if (manifest := owner(index, decision.name)) is None:
        raise InputError(f"The store has no version of {decision.name}. Nothing was changed.")
    if server.may_decide(user, manifest):
        return None
    return _forbidden(f"This needs a role that may edit the DAG of {manifest}.", decision)


def _other(store: Store, index: Index, decision: Decision) -> Entry | None:
    """The version that the decision is about, beside the served one."""
    name = decision.name
    if decision.action != "rollback":
        version = {
            "hold": None,
            "rollout": decision.to,
            "recall": decision.rolling,
        }.get(decision.action, decision.seen.waiting)
        return find_version(store, index, name, version) if version else None
    if decision.to:
        return find_version(store, index, name, decision.to)
    past = read_generation(store, desk.earlier(store, index, name, None), only=name)
    return past.models[name] if past else None


def _carry_out(store: Store, decision: Decision, reach: rollouts.Reach, author: Author) -> None:
    name, seen = decision.name, decision.seen
    if decision.action == "promote":
        rollouts.promote(store, {name: seen}, author)
    elif decision.action == "rollout":
        rollouts.roll_out(store, name, seen, decision.to, reach, author)
    elif decision.action == "recall":
        desk.rollback(store, name, None, author, seen)
    elif decision.action == "rollback":
        desk.rollback(store, name, decision.to, author, seen)
    else:
        {"reject": desk.reject, "hold": desk.hold}[decision.action](store, name, seen, author)


def make_router(connect: Callable[[], Store], *, guarded: bool) -> APIRouter:
    from airflow.api_fastapi.core_api.security import get_user

    router = APIRouter()

    @router.get("/decide")
    def confirm(
        user: Annotated[Any, Depends(get_user)], decision: Annotated[Decision, Query()]
    ) -> HTMLResponse:
        index = read_index(store := connect())
        if refusal := _refusal(user, index, decision):
            return refusal
        desk.require_as_seen(index, {decision.name: decision.seen})
        served, other = index.models.get(decision.name), _other(store, index, decision)
        if other is None and decision.action in ("rollout", "recall"):
            raise InputError(f"No version of {decision.name} waits or is rolling out.")
        decision.to = other.version if other and decision.action in ("rollback", "rollout") else ""
        pair = [entry for entry in (served, other) if entry]
        return render(
            "decide.html",
            problems=[],
            decision=decision,
            other=other,
            pair=pair,
            compared=compare(*(describe(store, e) for e in pair)) if len(pair) == 2 else None,
            token=server.form_token(user, decision.model_dump()),
            max_reason=MAX_REASON,
            rollout=index.live_rollouts.get(decision.name),
            guarded=guarded,
        )

    @router.post("/decide")
    def decide(
        user: Annotated[Any, Depends(get_user)],
        decision: Annotated[Decision, Query()],
        token: Annotated[str, Form()] = "",
        reason: Annotated[str, Form()] = "",
        percent: Annotated[str, Form()] = "",
        canaries: Annotated[str, Form()] = "",
        max_failures: Annotated[str, Form()] = "",
        sec_fetch_site: Annotated[str, Header()] = "same-origin",
    ) -> Response:
        store = connect()
        if refusal := _refusal(user, read_index(store), decision):
            return refusal
        expected = server.form_token(user, decision.model_dump())
        if sec_fetch_site != "same-origin" or not hmac.compare_digest(
            token.encode(), expected.encode()
        ):
            return _forbidden("This is not a form that this Airflow gave you.", decision)
        author = Author.of(str(user.get_name()), reason)
        if not author.why:
            raise InputError("Give a reason, for the history. Nothing was changed.")
        reach = rollouts.Reach.of(percent or None, [canaries], max_failures or None)
        _carry_out(store, decision, reach, author)
        return RedirectResponse("model?" + urlencode({"name": decision.name}), 303)

    return router
