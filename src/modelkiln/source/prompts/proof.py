"""Holds a `conv_template` to the model's own template, token for token."""

from collections.abc import Iterator
from typing import Any

from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.runtime.chat.messages import exchange
from modelkiln.runtime.chat.prompter import Prompter
from modelkiln.source.prompts.derive import render, shared_length
from modelkiln.source.vocabulary import Vocabulary

_MESSAGES = [
    "What is 12 + 30?",
    "It is 42.\n\nAnything else?",
    "Say it in French, s'il vous pla\u00eet.",
    "Quarante-deux !",
    "(Thanks)",
]
CONVERSATIONS = [(system, _MESSAGES[:count]) for system in (None, "Be brief.") for count in (1, 5)]
_SHOWN = 40


def differences(
    template: dict[str, Any], own: ChatTemplate, vocabulary: Vocabulary, default: str | None
) -> Iterator[str]:
    """A warning for each conversation to which MLC's engine gives other tokens than the model's.

    `default` is the system message that the engine is expected to put where none is given.
    """
    engine = Prompter(template, vocabulary.loaded)
    for system, texts in CONVERSATIONS:
        expected = render(own, exchange(system or default, texts))
        if expected is None:
            continue  # the model takes no system message
        ours, theirs = engine.chat_prompt(exchange(system, texts)), engine.encode(expected)
        if ours != theirs:
            case = f"{'with' if system else 'without'} a system message"
            shown = _contrast(vocabulary, ours, theirs)
            yield f"In MLC's engine, prompts differ from the model's own, {case}: {shown}."


def _contrast(vocabulary: Vocabulary, ours: list[int], theirs: list[int]) -> str:
    """Two prompts in words, from a little before where they differ."""
    start = max(shared_length(ours, theirs) - 2, 0)
    shown = [vocabulary.loaded.decode(ids[start:], False)[:_SHOWN] for ids in (ours, theirs)]
    if shown[0] == shown[1]:
        return f"the ids {ours[start : start + 6]} where it has {theirs[start : start + 6]}"
    return f"{shown[0]!r} where it has {shown[1]!r}"
