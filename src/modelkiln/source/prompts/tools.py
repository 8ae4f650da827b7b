"""Finds a template's ToolFormat by rendering calls, and proves it by reading others back."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from modelkiln._util.sandbox import TemplateError, TooSlowError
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
_FALLBACK = ToolFormat(marker="", start="", after_name="", between=None, end="")


class _UnfitError(Exception):
    """A template takes tools, and `kiln serve` cannot call them. The message says why."""


def with_tools(own: ChatTemplate, vocabulary: Vocabulary) -> tuple[ChatTemplate, list[str]]:
    """The template with its format of tool calls, if it has one, and notes on that."""
    if "tools" not in own.source:
        return own, []
    try:
        if not (place := _place_of_tools(own)):
            return own, []
        form, notes = _format(own, _FALLBACK.model_copy(update={"tools_in": place}), vocabulary)
        _prove(_with(own, form), form)
        tokens = vocabulary.loaded.encode(form.texts, add_special_tokens=False).ids
        if set(tokens) & set(vocabulary.eos):
            raise _UnfitError("its calls have a token that ends an answer")
    except (_UnfitError, TooSlowError) as error:
        return own, [f"`kiln serve` calls no tools, though the chat template takes them: {error}."]
    return _with(own, form), notes


def _with(own: ChatTemplate, form: ToolFormat) -> ChatTemplate:
    return replace(own, tool_calls=form.model_dump())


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


def _written(own: ChatTemplate, calls: Calls, call_id: str = CALL_ID) -> str:
    """An answer that makes these calls, less what surrounds any answer. Empty if it is refused."""
    plain = _text(own, {"role": "assistant", "content": PROBE}, answered=True)
    text = _text(own, calling(calls, call_id), answered=True).rstrip()
    before, _, after = (part.rstrip() for part in plain.partition(PROBE))
    if not text:
        return ""
    if not (text.startswith(before) and text.endswith(after.lstrip())):
        raise _UnfitError("it writes a call in another turn than an answer")
    return text.removeprefix(before).removesuffix(after.lstrip()).strip()


def _between_calls(text: str, calls: Calls) -> list[str] | None:
    """The texts around each call's name and its JSON arguments, if all are there in order."""
    parts = []
    for name, arguments in calls:
        ((key, value),) = arguments.items()
        parts += [name, rf'\{{\s*"{key}"\s*:\s*{value}\s*\}}']
    found = re.fullmatch("(.*?)".join(["", *parts, ""]), text.replace(CALL_ID, ID), re.S)
    return list(found.groups()) if found else None


def _format(
    own: ChatTemplate, base: ToolFormat, vocabulary: Vocabulary
) -> tuple[ToolFormat, list[str]]:
    own = _with(own, base)
    if _PROBES[0][0] not in (one := _written(own, _PROBES[:1])):
        return _unwritten_format(own, base, vocabulary)
    # Some templates pass a string of arguments on, within the braces of a notation of their own.
    if not (texts := _between_calls(one, _PROBES[:1])) or texts[1].rstrip().endswith("{"):
        raise _UnfitError("its calls are not a name and then a JSON object")
    start, after_name, end = texts
    both = _between_calls(_written(own, _PROBES), _PROBES)
    marker = _marker(start, vocabulary)
    found = {
        "marker": marker,
        "start": start.removeprefix(marker),
        "after_name": after_name,
        "between": both[2] if both else None,
        "end": end,
        "optional_marker": _PYTHON_TAG if not marker and _PYTHON_TAG in vocabulary.ids else "",
        "short_ids": not _written(own, _PROBES[:1], f"call_{CALL_ID}"),
    }
    return base.model_copy(update=found), []


def _marker(start: str, vocabulary: Vocabulary) -> str:
    """The marker with which the text before a call's name begins. Bare JSON has none."""
    added = [token["content"] for token in vocabulary.tokenizer["added_tokens"]]
    if tokens := [token for token in added if len(token) > 2 and start.startswith(token)]:
        return str(max(tokens, key=len))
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


def _prove(own: ChatTemplate, form: ToolFormat) -> None:
    """Refuse a format unless other calls are read back whole, and a result reaches the model."""
    calls = _PROOFS if form.between else _PROOFS[:1]
    text = _written(own, calls)
    if list(_read(form, text)) != calls or not text.endswith(form.end.replace(ID, CALL_ID)):
        raise _UnfitError("the calls that it writes cannot be read back")
    result = {"role": "tool", "content": PROBE, "tool_call_id": CALL_ID}
    if PROBE not in _text(own, calling(calls[:1]), result):
        raise _UnfitError("it has no place for a call's result")
