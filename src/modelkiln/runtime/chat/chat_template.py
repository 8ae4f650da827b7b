"""A model's own Jinja chat template, rendered as transformers renders it.

What the template refuses is raised as the sandbox's TemplateError.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln._util import sandbox
from modelkiln.manifest.chat import text_of
from modelkiln.runtime.chat import tool_messages
from modelkiln.runtime.chat.arguments import JSON, SYNTAXES
from modelkiln.runtime.chat.messages import PROBE, Message, calling, probe
from modelkiln.runtime.chat.tool_format import ToolFormat

TEMPLATE_FILE = "chat_template.jinja"
_SETTINGS, _TOOL_FORMAT = "chat_template", "tool_format"
"""Keys of mlc-chat-config.json. A release that knows only JSON calls takes any format among the
settings for JSON. So another syntax has its own key, and that release refuses tools."""
_REASONING = ("reasoning_content", "thinking", "reasoning")
_OURS = {"messages", "tools", "documents", "add_generation_prompt", "strftime_now"}


def _in_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, str]
    """The special tokens, by the names under which a template reads them, such as `bos_token`."""
    switches: dict[str, bool] = field(default_factory=dict)
    """The task's variables, which a request's replace."""
    system_message: str | None = None
    """The task's system message, for conversations that begin with none."""
    tool_calls: dict[str, Any] | None = None
    """The fields of its ToolFormat, if the model calls tools."""
    _read: dict[tuple[str, bool], bool] = field(default_factory=dict, init=False, compare=False)

    @property
    def settings(self) -> dict[str, Any]:
        """Every field but the source."""
        return {
            "special_tokens": self.special_tokens,
            "switches": self.switches,
            "system_message": self.system_message,
            **({"tool_calls": self.tool_calls} if self.tool_calls else {}),
        }

    @property
    def config(self) -> dict[str, Any]:
        """Its keys in mlc-chat-config.json."""
        settings = self.settings
        if not self.tool_format or self.tool_format.syntax == JSON:
            return {_SETTINGS: settings}
        return {_TOOL_FORMAT: settings.pop("tool_calls"), _SETTINGS: settings}

    @classmethod
    def of_config(cls, config: dict[str, Any], folder: Path) -> "ChatTemplate | None":
        """The template of a version with this mlc-chat-config.json, if it has its model's own."""
        if not (settings := config.get(_SETTINGS)):
            return None
        source = (folder / TEMPLATE_FILE).read_bytes().decode()
        return cls(source, **{"tool_calls": config.get(_TOOL_FORMAT)} | settings)

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format of its calls, unless it has none, or one that only a later release knows."""
        if not self.tool_calls or self.tool_calls.get("syntax", JSON) not in SYNTAXES:
            return None
        return ToolFormat(**self.tool_calls)

    @cached_property
    def variables(self) -> frozenset[str]:
        """The variables that the template reads, and that a request may set."""
        return sandbox.variables_of(self.source) - _OURS - self.special_tokens.keys()

    @property
    def thinks(self) -> bool:
        return any(tag in self.source for tag in ("think>", "THINK]", "<channel|>"))

    def mentions(self, tag: str) -> bool:
        return tag in self.source

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        """Messages in the form that this template reads, where OpenAI's API allows another."""
        return [self._adapted(message) for message in messages]

    def _adapted(self, given: Message) -> Message:
        message = {key: value for key, value in given.items() if value is not None}
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        elif self._needs_content:
            message.setdefault("content", "")
        if self.tool_format and self.tool_format.short_ids:
            message = tool_messages.with_short_ids(message)
        if message["role"] == "developer" and "developer" not in self.source:
            message["role"] = "system"
        role, content = message["role"], message.get("content")
        if isinstance(content, list) and not self._reads(role, parts=True):
            message["content"] = text_of(message)
        elif isinstance(content, str) and self._needs_parts(role):
            message["content"] = _in_parts(content)
        if message.get("tool_calls") and self._wants_parsed_arguments:
            calls = message["tool_calls"]
            message["tool_calls"] = list(map(tool_messages.with_parsed_arguments, calls))
        if reasoning := [message[key] for key in _REASONING if key in message]:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
            if role == "assistant" and reasoning[0] and self._wants_thinking_part:
                part = {"type": "thinking", "thinking": reasoning[0]}
                message["content"] = [part, *_in_parts(text_of(message))]
        return message

    def _needs_parts(self, role: str) -> bool:
        """Whether it reads even plain text only as a list of parts, as some vision models' do."""
        return not self._reads("user", parts=False) and self._reads(role, parts=True)

    def _reads(self, role: str, *, parts: bool) -> bool:
        """Whether the template writes out this role's text, given as a string or as parts."""
        if (role, parts) not in self._read:
            messages = probe(role)
            if parts:
                messages = [m | {"content": _in_parts(m["content"])} for m in messages]
            text = self._tried(messages)
            dumped = re.search(rf"""text['"]: ?['"]{PROBE}""", text)
            self._read[role, parts] = PROBE in text and not dumped
        return self._read[role, parts]

    @cached_property
    def _wants_thinking_part(self) -> bool:
        """Whether it reads earlier thinking only as a part of the content, as Ministral's does."""
        question, answer, _ = probe("assistant")
        beside = answer | {"content": "b", "thinking": PROBE, "reasoning_content": PROBE}
        within = answer | {"content": [{"type": "thinking", "thinking": PROBE}, *_in_parts("b")]}
        return (
            self._reads("assistant", parts=True)
            and PROBE not in self._tried([question, beside])
            and re.search(f"{PROBE}(?!['\"])", self._tried([question, within])) is not None
        )

    @cached_property
    def _needs_content(self) -> bool:
        """Whether it fails on an answer that has calls and no content, as Qwen3's does."""
        question, _, result = probe("tool")
        calls = map(tool_messages.with_parsed_arguments, calling([("f", {})])["tool_calls"])
        return not self._tried([question, {"role": "assistant", "tool_calls": list(calls)}, result])

    @cached_property
    def _wants_parsed_arguments(self) -> bool:
        """Whether it reads a tool call's arguments, and would quote or refuse the API's string."""
        if self.tool_format and self.tool_format.syntax != JSON:
            return True
        messages = probe("tool")
        messages[1]["tool_calls"] = calling([("f", {PROBE: 1})])["tool_calls"]
        return "tool_calls" in self.source and json.dumps({PROBE: 1}) not in self._tried(messages)

    def _tried(self, messages: list[Message]) -> str:
        """The text for a probe, or none if it is refused. A slow template gets no more probes."""
        try:
            return self.rendered(messages)
        except sandbox.TooSlowError:
            raise
        except sandbox.TemplateError:
            return ""

    def rendered(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> str:
        """The template's text for these messages, with nothing adapted or added."""
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        given = {**self.special_tokens, **usual, **self.switches, **(variables or {})}
        return sandbox.render(self.source, given | {"messages": messages}, now)

    def with_system_message(self, messages: Sequence[Message]) -> list[Message]:
        if self.system_message is None or messages[0]["role"] in ("system", "developer"):
            return list(messages)
        return [self._adapted({"role": "system", "content": self.system_message}), *messages]

    def prompt(
        self, messages: Sequence[Message], variables: Mapping[str, Any], now: datetime | None = None
    ) -> str:
        """The text of a prompt, from messages that were `adapted`. `tools` is a variable."""
        messages, variables = self.with_system_message(messages), dict(variables)
        if form := self.tool_format:
            if form.calls_in_content:
                messages = [tool_messages.with_calls_in_content(m, form) for m in messages]
            if (tools := variables.pop("tools", None)) and form.tools_in == "system":
                messages = tool_messages.with_tools_in_system(messages, tools)
            elif tools:
                variables[form.tools_in] = tools
        return self.rendered(messages, variables, now)
