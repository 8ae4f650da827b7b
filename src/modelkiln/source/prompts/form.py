"""A prompt format, and how it is written as MLC's `conv_template`."""

from dataclasses import dataclass
from typing import Any

from modelkiln.runtime.chat.conv_template import SYSTEM
from modelkiln.source.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Form:
    with_system: str | None
    """The text before the first message, around SYSTEM, or None if it has no system turn."""
    without_system: str | None
    """The opening with no system message, or None if the default message takes its place."""
    ignores_system: bool = False
    default_system: str = ""
    bos: bool = False
    """Whether the BOS goes before the opening, as an id."""
    user: str = ""
    after_user: str = ""
    assistant: str = ""
    before_answer: str = ""
    before_earlier_answer: str = ""
    after_assistant: str = ""
    tool: str | None = None
    stops: tuple[str, ...] = ()
    trimmed: tuple[str, ...] = ()
    """The roles whose messages lose the white space around them."""
    has_date: bool = False
    """Whether the model's own template writes today's date, where this form has a fixed one."""
    drops_reasoning: bool = False
    keeps_gap: bool = False
    """Whether the line breaks between the reasoning that it drops and the answer stay."""


def conv_template(
    form: Form, name: str, system: str, vocabulary: Vocabulary, *, system_turn: bool
) -> dict[str, Any]:
    """A form as MLC's `conv_template`, whose one opening has a `system_turn` or lacks it."""
    bos_text = vocabulary.settings.named.get("bos", "")
    without = form.without_system or ""
    starts_with_bos = vocabulary.start == [vocabulary.bos] and without.startswith(bos_text)
    start = bos_text if starts_with_bos else ""
    bare = without if form.ignores_system else start + SYSTEM + without.removeprefix(start)
    opening = form.with_system if form.with_system and system_turn else bare
    has_role = opening.endswith(form.user)
    tool = {} if form.tool is None else {"tool": form.tool}
    slots = {role: f"{{{role}_message}}" for role in ("user", "assistant", "tool")}
    template = {
        "name": name,
        "system_template": opening.removesuffix(form.user),
        "system_message": system,
        "system_prefix_token_ids": [0] if form.bos else None,
        "add_role_after_system_message": has_role,
        "roles": {"user": form.user, "assistant": form.assistant, **tool},
        "role_templates": slots | {"assistant": form.before_earlier_answer + slots["assistant"]},
        "messages": [],
        "seps": list(dict.fromkeys([form.after_user, form.after_assistant])),
        "role_content_sep": "",
        "role_empty_sep": form.before_answer,
        "stop_str": list(form.stops),
        "function_string": "",
        "use_function_calling": False,
        **({"strip_reasoning_in_history": True} if form.drops_reasoning else {}),
    }
    return with_own_ids(template, vocabulary)


def with_start(template: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """The template, starting with the tokens that the tokenizer puts before a text."""
    return template | ({"system_prefix_token_ids": vocabulary.start} if vocabulary.start else {})


def with_own_ids(template: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """Replace a template's fixed ids, which are right for one model only."""
    added = {token["content"] for token in vocabulary.tokenizer["added_tokens"]}
    ends = [*template.get("stop_str", []), *({template["seps"][-1].strip()} & added)]
    stops = {vocabulary.ids[end] for end in ends if end in vocabulary.ids}
    prefix = template.get("system_prefix_token_ids")
    if prefix and len(prefix) == 1:
        prefix = None if vocabulary.bos is None else [vocabulary.bos]
    ids = {"system_prefix_token_ids": prefix, "stop_token_ids": sorted(stops | set(vocabulary.eos))}
    return template | ids
