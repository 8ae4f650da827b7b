"""Matching a word that someone typed against the known ones."""

import difflib
from collections.abc import Iterable


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice most like `word`, or nothing if there is no choice."""
    by_fold = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold()[:200], by_fold, n=1, cutoff=0)
    return f" Did you mean {by_fold[close[0]]!r}?" if close else ""


def choose(word: str, choices: Iterable[str], kind: str) -> str:
    """The choice that `word` spells, whatever its case. Raises ValueError with the nearest one."""
    choices = list(choices)
    for choice in choices:
        if choice.casefold() == word.strip().casefold():
            return choice
    raise ValueError(f"unknown {kind} {word[:100]!r}.{nearest(word, choices)}")
