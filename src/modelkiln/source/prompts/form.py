"""A prompt format, and how it is written as MLC's `conv_template`."""

from dataclasses import dataclass, field
from typing import Any

from modelkiln.runtime.prompter import EXTRAS, SYSTEM
from modelkiln.source.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Form:
    with_system: str | None
    """All that comes before the first message, around SYSTEM. None if it takes no such thing."""
    without_system: str | None
    """None where the default system message takes its place."""
    ignores_system: bool = False
    default_system: str = ""
    last_system: str = ""
    """Where the system message goes, if that is before the last message and not the first."""
    bos: bool = False
    """Whether the BOS goes before all that, as an id."""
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
    dates: dict[str, str] = field(default_factory=dict)
    """Text that stands for today, and its format."""
    drops_reasoning: bool = False
    keeps_gap: bool = False
    """Whether the line breaks between the reasoning that it drops and the answer stay."""


def conv_template(
    form: Form, name: str, system: str, vocabulary: Vocabulary, *, system_turn: bool
) -> dict[str, Any]:
    """The engine has one opening, with a `system_turn` or without. Our runtime gets both."""
    bos_text = vocabulary.settings.named.get("bos", "")
    without = form.without_system or ""
    start = bos_text if vocabulary.adds_bos and without.startswith(bos_text) else ""
    bare = without if form.ignores_system else start + SYSTEM + without.removeprefix(start)
    opening = form.with_system if form.with_system and system_turn else bare
    has_role = opening.endswith(form.user)
    tool = {} if form.tool is None else {"tool": form.tool}
    slots = {role: f"{{{role}_message}}" for role in ("user", "assistant", "tool")}
    extras = {
        "with_system": form.with_system,
        "without_system": form.without_system,
        "last_system": form.last_system,
        "trimmed": list(form.trimmed),
        "dates": form.dates,
        "bos": vocabulary.bos if vocabulary.adds_bos and not form.bos else None,
        **({"keeps_gap": True} if form.keeps_gap else {}),
    }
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
        **({EXTRAS: extras} if form.user or form.assistant else {}),
    }
    return with_own_ids(template, vocabulary)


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
