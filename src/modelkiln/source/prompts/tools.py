"""Finds a template's ToolFormat by rendering calls, and proves it by reading others back."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from modelkiln._util.sandbox import TemplateError, TooSlowError
from modelkiln.runtime.chat.arguments import JSON, SYNTAXES
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.runtime.chat.messages import CALL_ID, PROBE, Message, calling, probe_tool
from modelkiln.runtime.chat.tool_format import ID, ToolFormat, ToolsIn
from modelkiln.runtime.chat.tool_parser import ToolCallParser
from modelkiln.source.prompts.derive import DATE
from modelkiln.source.vocabulary import Vocabulary

Calls = list[tuple[str, dict[str, Any]]]
_PROBES: Calls = [("Zq1tool", {"Zq1key": 1}), ("Zq2tool", {"Zq2key": 2})]
_PROOFS: Calls = [
    ("get_weather", {"city": 'Saint-\u00c9tienne "}\n', "days": [1, 2.5], "at": {"sea": None}}),
    ("now", {}),
    ("get_weather", {"metric": True}),
]
_TOOLS = [probe_tool(name) for name in dict(_PROBES + _PROOFS)]
_QUESTION = {"role": "user", "content": "Zq1user"}
_EXAMPLE = re.compile(
    r'(<\w+>)(\s*\{"name": )<[^<>]+>(, "\w+": )<[^<>]+>(\}\s*</\w+>)',
)
"""The instruction with which Hermes and its heirs show a call."""
_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]|[^\s\[{\"]{3,}")
_PYTHON_TAG, _LIST, _LIST_END = "<|python_tag|>", "<|tool_call|>", "<|/tool_call|>"
_CALL_START, _CALL_END = "<|tool_call_start|>", "<|tool_call_end|>"
_FALLBACK = ToolFormat(marker="", start="", after_name="", between=None, end="")


class _UnfitError(Exception):
    """A template takes tools, and `kiln serve` cannot call them. The message says why."""


class ToolSupport(NamedTuple):
    template: ChatTemplate
    """The template, with its format of tool calls if it has one."""
    notes: list[str]
    stop: str = ""
    """The token that ends an answer with calls, if that is not the one that ends any other."""


def with_tools(own: ChatTemplate, vocabulary: Vocabulary) -> ToolSupport:
    if "tools" not in own.source:
        return ToolSupport(own, [])
    try:
        if not (place := _place_of_tools(own)):
            return ToolSupport(own, [])
        form, notes = _format(own, _FALLBACK.model_copy(update={"tools_in": place}), vocabulary)
        stop = _prove(_with(own, form), form, vocabulary)
        tokens = vocabulary.loaded.encode(form.texts, add_special_tokens=False).ids
        if set(tokens) & set(vocabulary.eos) or (stop and stop in form.texts):
            raise _UnfitError("its calls have a token that ends an answer")
    except (_UnfitError, TooSlowError) as error:
        note = f"`kiln serve` calls no tools, though the chat template takes them: {error}."
        return ToolSupport(own, [note])
    return ToolSupport(_with(own, form), notes, stop)


def _with(own: ChatTemplate, form: ToolFormat) -> ChatTemplate:
    return replace(own, tool_calls=form.stored)


def _text(own: ChatTemplate, *messages: Message, answered: bool = False) -> str:
    """The prompt for the question, these messages and the tools, or nothing if it is refused."""
    variables = {"tools": _TOOLS, "add_generation_prompt": not answered}
    try:
        return own.prompt(own.adapted([_QUESTION, *messages]), variables, DATE)
    except TooSlowError:
        raise
    except TemplateError:
        return ""


def _place_of_tools(own: ChatTemplate) -> ToolsIn | None:
    for place in get_args(ToolsIn):
        text = _text(_with(own, _FALLBACK.model_copy(update={"tools_in": place})))
        if all(tool["function"]["name"] in text for tool in _TOOLS):
            found: ToolsIn = place
            return found
    return None


def _written(
    own: ChatTemplate, calls: Calls, vocabulary: Vocabulary, call_id: str = CALL_ID
) -> tuple[str, str]:
    """An answer that makes these calls, less what surrounds any answer, or empty if it is refused.

    With it comes the token that ends it, if the template leaves the turn open for the results.
    """
    plain = _text(own, {"role": "assistant", "content": PROBE}, answered=True)
    text = _text(own, calling(calls, call_id), answered=True).rstrip()
    before, _, after = (part.rstrip() for part in plain.partition(PROBE))
    if not text:
        return "", ""
    if text.startswith(before):
        text, end = text.removeprefix(before), after.lstrip()
        if text.endswith(end):
            return text.removesuffix(end).strip(), ""
        if stop := _added_token(text.endswith, vocabulary):
            return text.removesuffix(stop).strip(), stop
    raise _UnfitError("it writes a call in another turn than an answer")


def _added_token(fits: Callable[[str], bool], vocabulary: Vocabulary) -> str:
    """The longest added token that fits, of those long enough to be a marker, or nothing."""
    added: list[str] = [token["content"] for token in vocabulary.tokenizer["added_tokens"]]
    return max((token for token in added if len(token) > 2 and fits(token)), key=len, default="")


def _between_calls(text: str, calls: Calls, form: ToolFormat) -> list[str] | None:
    """The texts around each call's name and its arguments, if all are there in order."""
    parts = []
    for name, arguments in calls:
        written = form.arguments.write(arguments)
        if form.syntax == JSON:
            parts += [name, r"\s*".join(map(re.escape, written.replace(" ", "")))]
        else:
            parts += [name, re.escape(written)]
    found = re.fullmatch("(.*?)".join(["", *parts, ""]), text.replace(CALL_ID, ID), re.S)
    return list(found.groups()) if found else None


def _format(
    own: ChatTemplate, base: ToolFormat, vocabulary: Vocabulary
) -> tuple[ToolFormat, list[str]]:
    if _PROBES[0][0] not in _written(_with(own, base), _PROBES[:1], vocabulary)[0]:
        return _unwritten_format(_with(own, base), base, vocabulary)
    # JSON comes last, since a template of any syntax may pass on a string of arguments.
    for syntax in sorted(SYNTAXES, key=lambda name: name == JSON):
        form = base.model_copy(update={"syntax": syntax})
        if found := _written_format(_with(own, form), form, vocabulary):
            return found, []
    raise _UnfitError("its calls are not a name and then arguments in a syntax that modelkiln has")


def _written_format(
    own: ChatTemplate, base: ToolFormat, vocabulary: Vocabulary
) -> ToolFormat | None:
    """The format of a template that writes calls, if their arguments have the base's syntax."""

    def written(calls: Calls, call_id: str = CALL_ID) -> str:
        return _written(own, calls, vocabulary, call_id)[0]

    texts = _between_calls(written(_PROBES[:1]), _PROBES[:1], base)
    # Some templates pass a string of arguments on, within the braces of a notation of their own.
    if not texts or texts[1].rstrip().endswith("{"):
        return None
    start, after_name, end = texts
    both = _between_calls(written(_PROBES), _PROBES, base)
    marker = _marker(start, vocabulary)
    found = {
        "marker": marker,
        "start": start.removeprefix(marker),
        "after_name": after_name,
        "between": both[2] if both else None,
        "end": end,
        "optional_marker": _PYTHON_TAG if not marker and _PYTHON_TAG in vocabulary.ids else "",
        "short_ids": not written(_PROBES[:1], f"call_{CALL_ID}"),
    }
    return base.model_copy(update=found)


def _marker(start: str, vocabulary: Vocabulary) -> str:
    """The marker with which the text before a call's name begins. Bare JSON has none."""
    if token := _added_token(start.startswith, vocabulary):
        return token
    if found := _MARKER.match(start):
        return found[0]
    if not re.match(r'\[?\s*\{\s*"', start):
        raise _UnfitError("nothing sets its calls apart from text")
    return ""


def _unwritten_format(
    own: ChatTemplate, base: ToolFormat, vocabulary: Vocabulary
) -> tuple[ToolFormat, list[str]]:
    """The format of a template that writes no calls: by its instruction, or its tokenizer."""
    if example := _EXAMPLE.search(_text(own)):
        marker, start, after_name, end = example.groups()
        start, after_name = f'{start}"', f'"{after_name}'
        between, origin = f"{end}\n{marker}{start}", "the example in its instructions"
    elif _LIST in vocabulary.ids:
        marker, start, after_name = _LIST, '[{"name": "', '", "arguments": '
        end = "}]" + (_LIST_END if _LIST_END in vocabulary.ids else "")
        between, origin = '}, {"name": "', f"the usual one for the token {_LIST}"
    elif _CALL_START in vocabulary.ids and _CALL_END in vocabulary.ids:
        marker, start, after_name, end = _CALL_START, "[", "", f"]{_CALL_END}"
        between, origin = ", ", f"the usual one for the token {_CALL_START}"
        base = base.model_copy(update={"syntax": "pythonic"})
    else:
        raise _UnfitError("it neither writes calls nor shows one")
    found = {"marker": marker, "start": start, "after_name": after_name, "between": between}
    note = (
        f"The chat template writes no tool calls, so their format is {origin}. `kiln serve` "
        "writes earlier calls in that format."
    )
    return base.model_copy(update=found | {"end": end, "calls_in_content": True}), [note]


def _read(form: ToolFormat, text: str) -> Iterator[tuple[str | None, object]]:
    parser = ToolCallParser(form, {name: {} for name, _ in _PROOFS}, json_answer=False)
    content, calls = parser.add(text, last=True)
    for call in calls if not content else ():
        with suppress(ValueError):
            yield call.name, json.loads(call.arguments)


def _prove(own: ChatTemplate, form: ToolFormat, vocabulary: Vocabulary) -> str:
    """Refuse a format unless other calls are read back whole, and a result reaches the model.

    Returns the token that ends an answer with calls, if it is not the usual one.
    """
    calls = _PROOFS if form.between else _PROOFS[:1]
    text, stop = _written(own, calls, vocabulary)
    if list(_read(form, text)) != calls or not text.endswith(form.end.replace(ID, CALL_ID)):
        raise _UnfitError("the calls that it writes cannot be read back")
    result = {"role": "tool", "content": PROBE, "tool_call_id": CALL_ID}
    if PROBE not in _text(own, calling(calls[:1]), result):
        raise _UnfitError("it has no place for a call's result")
    return stop
