"""A conversation's messages, in the form of OpenAI's API."""

import json
from collections.abc import Sequence
from typing import Any

from modelkiln.errors import InputError

Message = dict[str, Any]
THINKING_TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>thought", "<channel|>")
"""Each tag that opens a model's thinking, and after it the one that closes it."""
PROBE = "Zq0text"
"""A word that no template has, by which a message is found in a prompt."""
CALL_ID = "Zq0callid"
"""A tool call's id for probes. It has nine characters, as Mistral's templates demand."""


class ConversationError(InputError):
    """The model's prompt format refuses a conversation, or has no place for a part of it."""


def exchange(system: str | None, texts: Sequence[str]) -> list[Message]:
    """A conversation from a system message, and the texts of user and assistant by turns."""
    first = [] if system is None else [{"role": "system", "content": system}]
    turns = [{"role": "assistant" if n % 2 else "user", "content": t} for n, t in enumerate(texts)]
    return first + turns


def probe(role: str) -> list[Message]:
    """The shortest usual conversation in which a message of this role says PROBE."""
    user, message = {"role": "user", "content": "a"}, {"role": role, "content": PROBE}
    return {
        "user": [message],
        "assistant": [user, message, user],
        "tool": [user, {"role": "assistant", "content": "b"}, message | {"tool_call_id": CALL_ID}],
    }.get(role, [message, user])


def probe_tool(name: str) -> dict[str, Any]:
    """A tool of this name, with all that a template may expect of one."""
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
    function = {"name": name, "description": "B", "parameters": parameters | {"required": []}}
    return {"type": "function", "function": function}


def calling(calls: Sequence[tuple[str, object]], call_id: str = CALL_ID) -> Message:
    """An answer that makes calls, given as names and arguments, as a client sends it back."""
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    made = [{"id": call_id, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": None, "tool_calls": made}
