"""Puts tools, earlier calls and their ids in the form that a chat template reads."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from modelkiln.manifest.chat import text_of
from modelkiln.runtime.chat.messages import ConversationError, Message
from modelkiln.runtime.chat.tool_format import ID_PATTERN, ToolFormat

_SYSTEM_MESSAGE = "You are a helpful assistant with some tools."
"""What precedes tools that go in a system message, where there is none. Phi-4-mini expects it."""


def with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """A tool call whose arguments are a mapping, if they are a JSON object."""
    with suppress(KeyError, TypeError, ValueError):
        function = call["function"]
        if isinstance(arguments := json.loads(function["arguments"] or "{}"), dict):
            # Some templates write the function whole, so the name must come first.
            first = {"name": function["name"]}
            return call | {"function": first | function | {"arguments": arguments}}
    return call


def _short_id(given: object) -> str:
    if isinstance(given, str) and re.fullmatch(ID_PATTERN, given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def with_short_ids(message: Message) -> Message:
    """A message whose ids have nine characters. A call and its result keep the same one."""
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [c | {"id": _short_id(c.get("id"))} for c in calls]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
    return message


def with_calls_in_content(message: Message, form: ToolFormat) -> Message:
    """A message whose calls are written out after its text."""
    if not (calls := message.get("tool_calls")):
        return message
    try:
        written = form.write(calls)
    except (KeyError, TypeError):
        raise ConversationError(
            "A tool call lacks the `name` or the `arguments` of its `function`. Give both, the "
            "arguments as a JSON object."
        ) from None
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [text_of(message), written]))}


def with_tools_in_system(messages: Sequence[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """A conversation whose system message has the tools' functions, as JSON, in its key `tools`."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _SYSTEM_MESSAGE}, *messages]
    functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": functions}, *messages[1:]]
