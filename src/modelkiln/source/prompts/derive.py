"""Finds the Form of a Jinja template, by rendering it around words that it cannot contain."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from modelkiln._util import sandbox
from modelkiln.errors import InputError
from modelkiln.runtime.prompter import SYSTEM, Turn
from modelkiln.source.prompts.form import Form
from modelkiln.source.vocabulary import Vocabulary

Conversation = tuple[str | None, Sequence[str]]
"""A system message, and the messages of user and assistant by turns."""

_S, _U, _A, _V = "Zq0system", "Zq1user", "Zq2answer", "Zq3user"
_SWITCH = "enable_thinking"
_PROBES: dict[str, Conversation] = {
    "one": (None, [_U]),
    "two": (None, [_U, _A, _V]),
    "system": (_S, [_U]),
    "system and two": (_S, [_U, _A, _V]),
    "spaced": (None, [f"{_U}\t", f"{_A}\t", f"{_V}\t"]),
    "spaced system": (f"{_S}\t", [_U]),
    "reasoning": (None, [_U, f"<think>{_S}</think>{_A}", _V]),
    "spaced reasoning": (None, [_U, f"<think>{_S}</think>\n\n{_A}", _V]),
}
_UNANSWERED: dict[str, Conversation] = {"asked": (None, [_U]), "answered": (None, [_U, _A])}


class UnfitTemplateError(Exception):
    """The template cannot be rendered, or is not a row of turns."""


def turns_of(messages: Sequence[str]) -> list[Turn]:
    return [Turn("assistant" if n % 2 else "user", text) for n, text in enumerate(messages)]


def variables(conversation: Conversation, *, answer: bool = True) -> dict[str, object]:
    system, messages = conversation
    first = [] if system is None else [{"role": "system", "content": system}]
    return {
        "messages": first + list(map(vars, turns_of(messages))),
        "add_generation_prompt": answer,
    }


def render(vocabulary: Vocabulary, cases: list[dict[str, object]]) -> list[sandbox.Rendering]:
    settings = vocabulary.settings
    given = {f"{role}_token": token for role, token in settings.named.items()}
    given_to_all = {**given, "tools": None, "documents": None, **vocabulary.switches}
    return sandbox.render(settings.chat_template, [given_to_all | case for case in cases])


def with_thinking(vocabulary: Vocabulary, *, thinking: bool) -> Vocabulary:
    """Refuses what the model's template has no switch for."""
    case = variables(_PROBES["one"])
    on, off = render(vocabulary, [case | {_SWITCH: value} for value in (True, False)])
    if on.text != off.text:
        return replace(vocabulary, switches={_SWITCH: thinking})
    if thinking != ("think>" in vocabulary.settings.chat_template):
        raise InputError(
            f"This model's chat template has no switch that turns thinking "
            f'{"on" if thinking else "off"}. Remove "thinking", or choose a model that has one.'
        )
    return vocabulary


def _around(text: str | None, *words: str) -> list[str] | None:
    """The text before, between and after the words, if it has each once and in that order."""
    if text is None or re.findall("|".join(words), text) != list(words):
        return None
    return re.split("|".join(words), text)


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    unlike = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unlike, min(len(a), len(b)))


def _shared_start(added: Sequence[str], a: str, b: str) -> str:
    """It never ends inside a token or a tag."""
    pattern = "|".join([*map(re.escape, added), r"<[^<>\s]*>", r"\w+", "."])
    first, second = (re.findall(pattern, text, re.S) for text in (a, b))
    return "".join(first[: shared_length(first, second)])


def derive(vocabulary: Vocabulary) -> Form:
    cases = {name: variables(probe) for name, probe in _PROBES.items()}
    cases |= {name: variables(probe, answer=False) for name, probe in _UNANSWERED.items()}
    renderings = dict(zip(cases, render(vocabulary, list(cases.values())), strict=True))
    texts = {name: rendering.text for name, rendering in renderings.items()}
    one, two = _around(texts["one"], _U), _around(texts["two"], _U, _A, _V)
    if not (one and two):
        error = renderings["one"].error or renderings["two"].error
        raise UnfitTemplateError(error or "it does not give each message once, in order")
    (opening, ending), (_, to_assistant, to_user, _) = one, two

    whole = "".join(two)
    added = [t["content"] for t in vocabulary.tokenizer["added_tokens"] if t["content"] in whole]
    shared = partial(_shared_start, sorted(added, key=len, reverse=True))
    handover = shared(to_assistant, ending)
    after_user = shared(handover, (texts["asked"] or "").rpartition(_U)[2])
    after_assistant = shared(to_user, (texts["answered"] or "").rpartition(_A)[2])
    user = to_user.removeprefix(after_assistant)
    ends = [token for token in added if after_assistant.strip().startswith(token) and token.strip()]
    dates = {sandbox.DATE.strftime(form): form for form in renderings["one"].dates}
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
        dates={text: form for text, form in dates.items() if text and text in opening},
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
    late = before == opening and _around(texts["system and two"], _U, _A, _S, _V)
    last = SYSTEM + after if late else ""
    return {"with_system": with_system, "without_system": opening, "last_system": last}


def _with_bos_as_id(form: Form, vocabulary: Vocabulary) -> Form:
    """It stays text where it opens every turn, or where what came first would gain a space."""
    bos = vocabulary.settings.named.get("bos")
    openings = [text for text in (form.with_system, form.without_system) if text is not None]
    encode = partial(vocabulary.loaded.encode, add_special_tokens=False)
    if (
        not bos
        or form.user.startswith(bos)
        or not all(
            text.startswith(bos)
            and encode(text + _U).ids == [vocabulary.bos, *encode(text.removeprefix(bos) + _U).ids]
            for text in openings
        )
    ):
        return form
    return replace(
        form,
        bos=True,
        with_system=form.with_system and form.with_system.removeprefix(bos),
        without_system=form.without_system and form.without_system.removeprefix(bos),
    )
