"""Holds a `conv_template` to the model's own template, token for token."""

from dataclasses import dataclass, field
from typing import Any

from modelkiln.runtime.prompter import EXTRAS, Prompter
from modelkiln.source.prompts.derive import Conversation, render, shared_length, turns_of, variables
from modelkiln.source.vocabulary import Vocabulary

_MESSAGES = [
    "What is 12 + 30?",
    "It is 42.\n\nAnything else?",
    "Say it in French, s'il vous pla\u00eet.",
    "Quarante-deux !",
    "(Thanks)",
]
CONVERSATIONS: list[Conversation] = [
    (system, _MESSAGES[:count]) for system in (None, "Be brief.") for count in (1, 5)
]
_REASONED = [_MESSAGES[0], "<think>\nAdd.\n</think>\n\nIt is 42.", "Why?"]
_SHOWN = 40


@dataclass(frozen=True)
class Proven:
    conversations: list[Conversation] = field(default_factory=list)
    """Those for which our runtime gives the ids of the model's own template."""
    switches: dict[str, bool] = field(default_factory=dict)


def prove(
    template: dict[str, Any],
    vocabulary: Vocabulary,
    *,
    engine_default: str | None,
    own_default: str,
) -> tuple[Proven, list[str]]:
    """The conversations that our runtime gets right, and a warning of the first difference.

    `engine_default` is the system message that the engine is expected to put where none is given.
    The template is not given `own_default` back, since it may treat a request's message otherwise.
    """
    engine = {key: value for key, value in template.items() if key != EXTRAS}
    undated = engine | {EXTRAS: template[EXTRAS] | {"dates": {}}} if EXTRAS in template else engine
    own = own_default or None
    cases = [
        (
            subject,
            Prompter(read, vocabulary.loaded),
            system,
            (system or (default if default != own else None), messages),
        )
        for subject, read, default in (
            ("Prompts differ", undated, template["system_message"] or None),
            ("In MLC's engine, prompts differ", engine, engine_default),
        )
        for system, messages in CONVERSATIONS
    ]
    if template.get("strip_reasoning_in_history"):
        subject, prompter, system, (default, _) = cases[0]
        cases.append((subject, prompter, system, (default, _REASONED)))
    renderings = render(vocabulary, [variables(meant) for *_, meant in cases])
    proven, warnings = [], []
    for (subject, prompter, system, meant), rendering in zip(cases, renderings, strict=True):
        if rendering.text is None:
            continue  # the model takes no system message
        ours, theirs = (
            prompter.prompt_of(turns_of(meant[1]), system),
            prompter.encode(rendering.text),
        )
        if ours != theirs:
            case = f"{'with' if system else 'without'} a system message"
            shown = contrast(vocabulary, ours, theirs)
            warnings.append(f"{subject} from the model's own, {case}: {shown}.")
        elif subject == cases[0][0] and not rendering.dates:  # a build may pass midnight
            proven.append(meant)
    return Proven(proven, vocabulary.switches), warnings[:1]


def contrast(vocabulary: Vocabulary, ours: list[int], theirs: list[int]) -> str:
    """Both, from a little before where they part."""
    start = max(shared_length(ours, theirs) - 2, 0)
    shown = [vocabulary.loaded.decode(ids[start:], False)[:_SHOWN] for ids in (ours, theirs)]
    if shown[0] == shown[1]:
        return f"the ids {ours[start : start + 6]} where it has {theirs[start : start + 6]}"
    return f"{shown[0]!r} where it has {shown[1]!r}"
