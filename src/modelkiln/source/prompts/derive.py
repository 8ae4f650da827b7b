"""Finds the Form of a Jinja template, by rendering it around words that it cannot contain."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

from modelkiln._util.sandbox import TemplateError
from modelkiln.errors import InputError
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.runtime.chat.conv_template import SYSTEM
from modelkiln.runtime.chat.messages import Message, exchange
from modelkiln.runtime.chat.prompter import THINKING_SWITCH
from modelkiln.source.prompts.form import Form
from modelkiln.source.vocabulary import Vocabulary

DATE = datetime(2024, 7, 26, tzinfo=timezone.utc)
"""The date that templates get for today, so that each always gives one `conv_template`."""
_S, _U, _A, _V = "Zq0system", "Zq1user", "Zq2answer", "Zq3user"
_PROBES: dict[str, tuple[str | None, list[str]]] = {
    "one": (None, [_U]),
    "two": (None, [_U, _A, _V]),
    "system": (_S, [_U]),
    "spaced": (None, [f"{_U}\t", f"{_A}\t", f"{_V}\t"]),
    "spaced system": (f"{_S}\t", [_U]),
    "reasoning": (None, [_U, f"<think>{_S}</think>{_A}", _V]),
    "spaced reasoning": (None, [_U, f"<think>{_S}</think>\n\n{_A}", _V]),
}
_UNANSWERED = {"asked": [_U], "answered": [_U, _A]}


class UnfitTemplateError(Exception):
    """The template is not a row of turns, so `conv_template` cannot describe it."""


def render(
    own: ChatTemplate, messages: list[Message], now: datetime = DATE, **variables: bool
) -> str | None:
    """The template's text, or None if it refuses these messages."""
    with suppress(TemplateError):
        return own.rendered(own.adapted(messages), variables, now)
    return None


def require_question(own: ChatTemplate) -> None:
    """Raise TemplateError for a template that cannot write even one question."""
    question = exchange(None, [_U])
    if _U not in own.rendered(own.adapted(question)):
        raise TemplateError("it leaves out the user's message")


def with_thinking(own: ChatTemplate, *, thinking: bool) -> ChatTemplate:
    """The template with thinking switched on or off. One with no such switch is refused."""
    question = exchange(None, [_U])
    on, off = (render(own, question, DATE, **{THINKING_SWITCH: value}) for value in (True, False))
    if on != off:
        return replace(own, switches={THINKING_SWITCH: thinking})
    if thinking != own.thinks:
        raise InputError(
            f"This model's chat template has no switch that turns thinking "
            f'{"on" if thinking else "off"}. Remove "thinking", or choose a model that has one.'
        )
    return own


def _around(text: str | None, *words: str) -> list[str] | None:
    """The text before, between and after the words, if it has each once and in that order."""
    if text is None or re.findall("|".join(words), text) != list(words):
        return None
    return re.split("|".join(words), text)


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    unlike = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unlike, min(len(a), len(b)))


def _shared_start(added: Sequence[str], a: str, b: str) -> str:
    """The common prefix of two texts, cut so that it ends inside no token or tag."""
    pattern = "|".join([*map(re.escape, added), r"<[^<>\s]*>", r"\w+", "."])
    first, second = (re.findall(pattern, text, re.S) for text in (a, b))
    return "".join(first[: shared_length(first, second)])


def derive(own: ChatTemplate, vocabulary: Vocabulary) -> Form:
    texts = {name: render(own, exchange(*probe)) for name, probe in _PROBES.items()}
    for name, turns in _UNANSWERED.items():
        texts[name] = render(own, exchange(None, turns), add_generation_prompt=False)
    one, two = _around(texts["one"], _U), _around(texts["two"], _U, _A, _V)
    if not (one and two):
        raise UnfitTemplateError("it does not give each message once, in order")
    (opening, ending), (_, to_assistant, to_user, _) = one, two

    whole = "".join(two)
    added = [t["content"] for t in vocabulary.tokenizer["added_tokens"] if t["content"] in whole]
    shared = partial(_shared_start, sorted(added, key=len, reverse=True))
    handover = shared(to_assistant, ending)
    after_user = shared(handover, (texts["asked"] or "").rpartition(_U)[2])
    after_assistant = shared(to_user, (texts["answered"] or "").rpartition(_A)[2])
    user = to_user.removeprefix(after_assistant)
    ends = [token for token in added if after_assistant.strip().startswith(token) and token.strip()]
    padded = {"system": (_S, "spaced system"), "user": (_V, "spaced"), "assistant": (_A, "spaced")}
    form = Form(
        **_openings(opening, texts),
        user=user,
        after_user=after_user,
        assistant=handover.removeprefix(after_user),
        before_answer=ending.removeprefix(handover),
        before_earlier_answer=to_assistant.removeprefix(handover),
        after_assistant=after_assistant,
        stops=tuple(filter(None, [max(ends, key=len) if ends else user.strip()])),
        trimmed=tuple(
            role
            for role, (word, name) in padded.items()
            if word in (texts[name] or "") and f"{word}\t" not in (texts[name] or "")
        ),
        has_date=render(own, exchange(None, [_U]), DATE + timedelta(days=400)) != texts["one"],
        drops_reasoning=texts["reasoning"] == texts["two"],
        keeps_gap=texts["spaced reasoning"] == (texts["two"] or "").replace(_A, f"\n\n{_A}"),
    )
    return _with_bos_as_id(form, vocabulary)


def _openings(opening: str, texts: dict[str, str | None]) -> dict[str, Any]:
    found = _around(texts["system"], _S, _U)
    if found is None:
        ignores = texts["system"] == texts["one"]
        return {"with_system": None, "without_system": opening, "ignores_system": ignores}
    before, after, _ = found
    with_system = before + SYSTEM + after
    if default := re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", opening, re.S):
        return {"with_system": with_system, "without_system": None, "default_system": default[1]}
    return {"with_system": with_system, "without_system": opening}


def _with_bos_as_id(form: Form, vocabulary: Vocabulary) -> Form:
    """The form with its BOS as an id, unless that opens every turn or would change tokens."""
    bos = vocabulary.settings.named.get("bos")
    openings = [text for text in (form.with_system, form.without_system) if text is not None]
    encode = partial(vocabulary.loaded.encode, add_special_tokens=False)
    if not bos or form.user.startswith(bos):
        return form
    for text in openings:
        rest = encode(text.removeprefix(bos) + _U).ids
        if not text.startswith(bos) or encode(text + _U).ids != [vocabulary.bos, *rest]:
            return form
    return replace(
        form,
        bos=True,
        with_system=form.with_system and form.with_system.removeprefix(bos),
        without_system=form.without_system and form.without_system.removeprefix(bos),
    )
