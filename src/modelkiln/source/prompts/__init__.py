"""Chooses a build's prompt format: the model's own wherever it has one."""

from dataclasses import dataclass, field, replace
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec, names
from modelkiln.runtime.prompter import SYSTEM
from modelkiln.source.prompts import named, proof
from modelkiln.source.prompts.derive import UnfitTemplateError, derive, with_thinking
from modelkiln.source.prompts.form import Form, conv_template, with_own_ids
from modelkiln.source.vocabulary import Vocabulary

__all__ = ["Prompt", "choose_prompt"]


@dataclass(frozen=True)
class Prompt:
    name: str
    template: dict[str, Any] | None
    """None where mlc-llm must give it."""
    system_message: str | None = None
    proven: proof.Proven = field(default_factory=proof.Proven)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Where MLC's engine departs from it in a way that leaves the format whole."""
    is_own: bool = False
    """Whether it follows the model's own template."""

    def from_mlc(self, lent: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        system = {} if self.system_message is None else {"system_message": self.system_message}
        return with_own_ids(lent | system, vocabulary)


def choose_prompt(spec: BuildSpec, vocabulary: Vocabulary) -> Prompt:
    if spec.thinking is None:
        return _chosen(spec, vocabulary)
    prompt = _chosen(spec, with_thinking(vocabulary, thinking=spec.thinking))
    if not prompt.is_own:
        raise InputError(
            f'"thinking" is a switch of the model\'s own template, and the format {prompt.name} '
            'takes its place. Remove "thinking" or conv_template.'
        )
    return prompt


def _chosen(spec: BuildSpec, vocabulary: Vocabulary) -> Prompt:
    name = spec.conv_template
    if not vocabulary.settings.chat_template:
        return _named(name or "LM", spec, vocabulary)
    try:
        own = derive(vocabulary)
    except UnfitTemplateError as error:
        cause = f"The model's own chat template cannot be followed: {error}."
        if name is None:
            raise InputError(f"{cause} Name its format with conv_template.") from None
        return replace(
            _named(name, spec, vocabulary), warnings=[f"{cause} {name} is used as it is."]
        )
    if name is None:
        return _followed(names.OWN_TEMPLATE, own, spec, vocabulary)

    turn = f"{own.user}...{own.after_user}{own.assistant}{own.before_answer}"
    marker = named.MARKERS.get(name)
    same = bool(marker and marker.lower() in (own.after_assistant + turn).lower())
    if same and not spec.force_conv_template and name not in named.ONLY_MLCS:
        return _followed(name, own, spec, vocabulary)
    contrast = f"The model's own chat template is not {name}: it writes a turn as {turn[:200]!r}."
    if marker and not same and not spec.force_conv_template:
        raise InputError(
            f"{contrast} Remove conv_template to use the model's own. If it was trained on {name} "
            'after all, add "force_conv_template": true.'
        )
    warnings = [] if same else [f"{contrast} Remove conv_template to use the model's own."]
    return replace(_named(name, spec, vocabulary), warnings=warnings)


def _named(name: str, spec: BuildSpec, vocabulary: Vocabulary) -> Prompt:
    if name not in named.FORMS:
        return Prompt(name, None, spec.system_message)
    # Open Assistant's models were mostly trained with no system turn.
    return _written(name, named.form_for(name, vocabulary), spec, vocabulary, turn=name != "oasst")


def _followed(name: str, form: Form, spec: BuildSpec, vocabulary: Vocabulary) -> Prompt:
    if known := named.FORMS.get(name):
        tool = known.tool if known.user == form.user else None
        form = replace(form, tool=tool, stops=tuple(dict.fromkeys([*form.stops, *known.stops])))
    # An empty system turn may stand in for none, but not for some other opening.
    with_empty = (form.with_system or "").replace(SYSTEM, "")
    turn = len(form.without_system or "") <= len(with_empty)
    prompt = _written(name, form, spec, vocabulary, turn=turn)
    assert prompt.template
    message = prompt.template["system_message"]
    empty_turn = _has_system_turn(form, spec, turn=turn)
    engine_default = message or ("" if empty_turn else None)
    proven, warnings = proof.prove(
        prompt.template, vocabulary, engine_default=engine_default, own_default=form.default_system
    )
    for fixed in form.dates:
        warnings.append(f"In MLC's engine, prompts have {fixed!r} where the model's own has today.")
    trims = [
        "MLC's engine keeps the white space around a message, which the model's template trims."
    ]
    notes = prompt.notes + trims * bool(form.trimmed)
    if form.keeps_gap:
        notes.append("MLC's engine also drops the line breaks after an earlier turn's thinking.")
    return replace(prompt, proven=proven, warnings=warnings, notes=notes, is_own=True)


def _has_system_turn(form: Form, spec: BuildSpec, *, turn: bool) -> bool:
    """Whether MLC's engine is given the opening that has one."""
    if form.with_system is None or form.without_system is None:
        return form.with_system is not None
    return turn if spec.system_message is None else bool(spec.system_message)


def _written(
    name: str, form: Form, spec: BuildSpec, vocabulary: Vocabulary, *, turn: bool
) -> Prompt:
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
        fate = "is left out" if form.ignores_system else "goes before the first turn"
        notes.append(f"The format has no system turn. A request's system message {fate}.")
    elif system_turn and form.without_system is not None and not message:
        notes.append(
            "Where a request has no system message, MLC's engine writes an empty one: "
            f"{form.with_system.replace(SYSTEM, '')!r} for {form.without_system!r}. "
            '"system_message": "" leaves it out.'
        )
    template = conv_template(form, name, message, vocabulary, system_turn=system_turn)
    return Prompt(name, template, notes=notes)
