"""Chooses a build's prompt format: the model's own wherever it has one."""

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from modelkiln._util import text
from modelkiln._util.sandbox import TemplateError
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec, names
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.runtime.chat.conv_template import OPENINGS, SYSTEM
from modelkiln.runtime.chat.prompter import Prompter
from modelkiln.source.prompts import derive, named, proof, tools
from modelkiln.source.prompts.form import Form, conv_template, with_own_ids, with_start
from modelkiln.source.vocabulary import Vocabulary

__all__ = ["Prompt", "choose_prompt"]


@dataclass(frozen=True)
class Prompt:
    name: str
    template: dict[str, Any] | None
    """MLC's `conv_template`, or None for a format that only mlc-llm has."""
    system_message: str | None = None
    chat_template: ChatTemplate | None = None
    """The model's own template, or None if a named format takes its place."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """The ways in which MLC's engine departs from the format without breaking it."""

    @property
    def tool_calls(self) -> str | None:
        """How many calls an answer can make, as a version records it."""
        if not (form := self.chat_template and self.chat_template.tool_format):
            return None
        return "parallel" if form.between else "single"

    def prompter(self, vocabulary: Vocabulary) -> Prompter:
        """The prompter of this format, or of bare text if only mlc-llm has the format."""
        template = self.template or conv_template(
            named.FORMS["LM"], "LM", self.system_message or "", vocabulary, system_turn=True
        )
        return Prompter(template, vocabulary.loaded, self.chat_template)

    def from_mlc(self, lent: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        system = {} if self.system_message is None else {"system_message": self.system_message}
        template = with_own_ids(lent | system, vocabulary)
        if lent.get("system_prefix_token_ids") or not any(lent["roles"].values()):
            return with_start(template, vocabulary)
        return template


def choose_prompt(spec: BuildSpec, vocabulary: Vocabulary) -> Prompt:
    own = ChatTemplate(vocabulary.settings.chat_template, vocabulary.settings.template_tokens)
    if spec.thinking is not None:
        own = derive.with_thinking(own, thinking=spec.thinking)
    prompt = _chosen(spec, own, vocabulary)
    if spec.thinking is not None and not prompt.chat_template:
        raise InputError(
            f'"thinking" is a switch of the model\'s own template, and the format {prompt.name} '
            'takes its place. Remove "thinking" or conv_template.'
        )
    if not prompt.chat_template:
        return prompt
    own, notes, stop = tools.with_tools(prompt.chat_template, vocabulary)
    if stop and prompt.template:
        stops = sorted({*prompt.template["stop_token_ids"], vocabulary.ids[stop]})
        prompt = replace(prompt, template=prompt.template | {"stop_token_ids": stops})
    return replace(prompt, chat_template=own, notes=[*prompt.notes, *notes])


def _chosen(spec: BuildSpec, own: ChatTemplate, vocabulary: Vocabulary) -> Prompt:
    name = spec.conv_template
    if not own.source:
        return _named(name or "LM", spec, vocabulary)
    try:
        derive.require_question(own)
        form = derive.derive(own, vocabulary)
    except TemplateError as error:
        return _stand_in(f"The model's own chat template fails: {error}.", spec, vocabulary)
    except derive.UnfitTemplateError as error:
        cause = f"MLC's engine cannot follow the model's own chat template: {error}."
        prompt = _stand_in(cause, spec, vocabulary)
        if spec.force_conv_template or name not in named.MARKERS:
            return prompt
        own = replace(own, system_message=spec.system_message or None)
        return replace(prompt, chat_template=own, warnings=[f"{cause} It gets {name}."])
    if name is None:
        return _followed(names.OWN_TEMPLATE, form, own, spec, vocabulary)

    turn = f"{form.user}...{form.after_user}{form.assistant}{form.before_answer}"
    marker = named.MARKERS.get(name)
    same = bool(marker and marker.lower() in (form.after_assistant + turn).lower())
    if same and not spec.force_conv_template and name not in named.ONLY_MLCS:
        return _followed(name, form, own, spec, vocabulary)
    contrast = f"The model's own chat template is not {name}: it writes a turn as {turn[:200]!r}."
    if marker and not same and not spec.force_conv_template:
        raise InputError(
            f"{contrast} Remove conv_template to use the model's own. If it was trained on {name} "
            'after all, add "force_conv_template": true.'
        )
    warnings = [] if same else [f"{contrast} Remove conv_template to use the model's own."]
    return replace(_named(name, spec, vocabulary), warnings=warnings)


def _stand_in(cause: str, spec: BuildSpec, vocabulary: Vocabulary) -> Prompt:
    """The task's named format, in place of a template that cannot be followed."""
    if (name := spec.conv_template) is None:
        raise InputError(f"{cause} Name its format with conv_template.") from None
    return replace(_named(name, spec, vocabulary), warnings=[f"{cause} {name} is used as it is."])


def _named(name: str, spec: BuildSpec, vocabulary: Vocabulary) -> Prompt:
    if name not in named.FORMS:
        return Prompt(name, None, spec.system_message)
    form = named.form_for(name, vocabulary)
    # Open Assistant's models were mostly trained with no system turn.
    template, notes = _written(name, form, spec, vocabulary, turn=name != "oasst")
    if form.user:
        template[OPENINGS] = {
            "with_system": form.with_system,
            "without_system": form.without_system,
        }
    return Prompt(name, with_start(template, vocabulary), notes=notes)


def _followed(
    name: str, form: Form, own: ChatTemplate, spec: BuildSpec, vocabulary: Vocabulary
) -> Prompt:
    if known := named.FORMS.get(name):
        tool = known.tool if known.user == form.user else None
        form = replace(form, tool=tool, stops=tuple(dict.fromkeys([*form.stops, *known.stops])))
    # An empty system turn may stand in for none, but not for some other opening.
    with_empty = (form.with_system or "").replace(SYSTEM, "")
    turn = len(form.without_system or "") <= len(with_empty)
    template, notes = _written(name, form, spec, vocabulary, turn=turn)

    # An empty message is given only to keep the template's own default out.
    system = spec.system_message or (spec.system_message if form.without_system is None else None)
    empty_turn = form.without_system is not None and _has_system_turn(form, spec, turn=turn)
    in_engine = "" if system is None and empty_turn else system
    warnings = list(islice(proof.differences(template, own, vocabulary, in_engine), 1))
    if form.has_date:
        date = f"{derive.DATE:%d %B %Y}"
        warnings.append(f"In MLC's engine, prompts have {date} where the model's own has today.")
    if form.trimmed:
        notes.append(
            "MLC's engine keeps the white space around a message, which the model's template trims."
        )
    if form.keeps_gap:
        notes.append("MLC's engine also drops the line breaks after an earlier turn's thinking.")
    own = replace(own, system_message=system)
    return Prompt(name, template, chat_template=own, warnings=warnings, notes=notes)


def _has_system_turn(form: Form, spec: BuildSpec, *, turn: bool) -> bool:
    """Whether MLC's engine is given the opening that has a system turn."""
    if form.with_system is None or form.without_system is None:
        return form.with_system is not None
    return turn if spec.system_message is None else bool(spec.system_message)


def _written(
    name: str, form: Form, spec: BuildSpec, vocabulary: Vocabulary, *, turn: bool
) -> tuple[dict[str, Any], list[str]]:
    """A format's `conv_template`, and notes on what it does with system messages."""
    if spec.system_message and form.with_system is None:
        raise InputError(
            "This model's prompt format has no place for a system message. Remove system_message."
        )
    pieces = " ".join(value for value in vars(form).values() if isinstance(value, str))
    if needed := [token for token in vocabulary.dropped if token in pieces]:
        raise InputError(
            f"Prompts need {text.some(needed)}, past the embedding's last row. Add rows to it."
        )
    message = form.default_system if spec.system_message is None else spec.system_message
    message = message.strip() if "system" in form.trimmed and spec.system_message else message
    system_turn, notes = _has_system_turn(form, spec, turn=turn), []
    if form.with_system is None:
        fate = "leaves it out" if form.ignores_system else "puts it before the first turn"
        notes.append(f"The format has no turn for a request's system message. MLC's engine {fate}.")
    elif system_turn and form.without_system is not None and not message:
        notes.append(
            "Where a request has no system message, MLC's engine writes an empty one: "
            f"{form.with_system.replace(SYSTEM, '')!r} for {form.without_system!r}. "
            '"system_message": "" leaves it out.'
        )
    return conv_template(form, name, message, vocabulary, system_turn=system_turn), notes
