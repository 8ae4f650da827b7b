"""Matching a word that someone typed against the known ones."""

import difflib
from collections.abc import Iterable, Sequence


def nearest(word: str, choices: Iterable[str], *, likeness: float = 0) -> str:
    """A sentence that suggests the choice most like `word`, or nothing if there is none.

    `likeness`, from 0 to 1, is how alike the two must be.
    """
    by_fold = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold()[:200], by_fold, n=1, cutoff=likeness)
    return f" Did you mean {by_fold[close[0]]!r}?" if close else ""


def nearest_or_all(word: str, choices: Sequence[str]) -> str:
    """A sentence that suggests a choice that `word` may be a slip for, or else lists them all."""
    return nearest(word, choices, likeness=0.6) or f" Choose from {', '.join(choices)}."


def choose(word: str, choices: Iterable[str], kind: str, offered: Sequence[str] = ()) -> str:
    """The choice that `word` spells, whatever its case.

    Otherwise it raises a ValueError that suggests one of `offered`, which by default are all.
    """
    choices = list(choices)
    for choice in choices:
        if choice.casefold() == word.strip().casefold():
            return choice
    raise ValueError(f"unknown {kind} {word[:100]!r}.{nearest_or_all(word, offered or choices)}")
