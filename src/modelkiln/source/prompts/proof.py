"""Holds a `conv_template` to the model's own template, token for token."""

from collections.abc import Iterator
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
_SHOWN = 40


def differences(
    template: dict[str, Any], vocabulary: Vocabulary, *, engine_default: str | None
) -> Iterator[str]:
    """The first for our runtime, or else the first for MLC's engine.

    `engine_default` is the system message that the engine is expected to put where none is given.
    """
    undated = (
        template | {EXTRAS: template[EXTRAS] | {"dates": {}}} if EXTRAS in template else template
    )
    engine = {key: value for key, value in template.items() if key != EXTRAS}
    readers = {
        "Prompts differ": (undated, template["system_message"] or None),
        "In MLC's engine, prompts differ": (engine, engine_default),
    }
    cases = [
        variables((system or default, messages))
        for _, default in readers.values()
        for system, messages in CONVERSATIONS
    ]
    renderings = iter(render(vocabulary, cases))
    for subject, (read, _) in readers.items():
        prompter = Prompter(read, vocabulary.loaded)
        for system, messages in CONVERSATIONS:
            expected = next(renderings).text
            if expected is None or (system and system not in expected):
                continue  # the model takes no system message
            theirs, ours = prompter.encode(expected), prompter.prompt_of(turns_of(messages), system)
            if ours != theirs:
                case = f"{'with' if system else 'without'} a system message"
                shown = contrast(vocabulary, ours, theirs)
                yield f"{subject} from the model's own, {case}: {shown}."
                return


def contrast(vocabulary: Vocabulary, ours: list[int], theirs: list[int]) -> str:
    """Both, from a little before where they part."""
    start = max(shared_length(ours, theirs) - 2, 0)
    shown = [vocabulary.loaded.decode(ids[start:], False)[:_SHOWN] for ids in (ours, theirs)]
    if shown[0] == shown[1]:
        return f"the ids {ours[start : start + 6]} where it has {theirs[start : start + 6]}"
    return f"{shown[0]!r} where it has {shown[1]!r}"
