"""The questions that every version is asked, and whether its answers loop."""

import math
import re
from dataclasses import dataclass

from modelkiln._util.text import digest
from modelkiln.cases.grading import SPACED, folded
from modelkiln.errors import InputError
from modelkiln.runtime.chat.prompter import Prompter
from modelkiln.runtime.probe import ANSWER_TOKENS
from modelkiln.store.records import Sample
from modelkiln.weights.design import Design

QUESTIONS = (
    "Who wrote Pride and Prejudice?",
    "Why is the sky blue?",
    "Give me three tips for sleeping better.",
    "Write a Python function that adds two numbers.",
    "Write a short note that thanks a neighbour for their help.",
    "What is the difference between a lake and a river?",
)
_WORD = re.compile(rf"{SPACED}+|\S")
_STUCK = re.compile(r"(?<!\S)((?:\S+ ){1,16}?)\1{3,}")
_STUTTER = re.compile(r"(\w{1,8}?)\1{11,}")
_REPEATED = 0.5
"""The share of repeated 4-grams at which an answer loops. Lists and code stay well below."""


@dataclass(frozen=True)
class Question:
    text: str
    tokens: list[int]
    limit: int

    @property
    def key(self) -> str:
        return digest([self.tokens, self.limit])


def _ordinary(design: Design) -> list[tuple[str, int]]:
    """The standard questions with their token limits, fewer and shorter for a large model."""
    weights = sum(math.prod(param.shape) for param in design.transformer.params())
    count = len(QUESTIONS) if weights < 16e9 else 2
    return [(text, 64 if weights < 4e9 else 32) for text in QUESTIONS[:count]]


def require_room_after_system_message(prompter: Prompter, context: int) -> None:
    """Refuse a system message that leaves no room for a short question and its answer."""
    if prompter.template["system_message"]:
        taken = len(prompter.prompt("Hi"))
        if taken + ANSWER_TOKENS > context:
            raise InputError(
                f'With the system message, the prompt "Hi" takes {taken} tokens, and the context '
                f"has {context}, so no request could be answered. Give a shorter system_message, "
                "or a longer context."
            )


def questions(prompter: Prompter, context: int, design: Design) -> list[Question]:
    """The standard questions that fit the context."""
    asked = [(text, prompter.prompt(text), limit) for text, limit in _ordinary(design)]
    return [
        Question(text, tokens, min(limit, context - len(tokens)))
        for text, tokens, limit in asked
        if len(tokens) < context
    ]


def loops(question: str, answer: str) -> bool:
    """Whether an answer goes round in circles, or only gives its question back."""
    pieces = _WORD.findall(folded(answer))
    words = [piece for piece in pieces if piece.isalnum()]
    asked = [piece for piece in _WORD.findall(folded(question)) if piece.isalnum()]
    runs = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    stuck = (match[0].split() for match in _STUCK.finditer(" ".join(pieces) + " "))
    return (
        any(len(run) >= (8 if any(map(str.isalpha, run)) else 100) for run in stuck)
        or bool(_STUTTER.search(re.sub(r"[\d_]", "", answer)))
        or (len(runs) >= 8 and 1 - len(set(runs)) / len(runs) >= _REPEATED)
        or (bool(words) and not " ".join(words).replace(" ".join(asked), "").strip())
    )


def sample(question: Question, answer: str, source_answer: str | None) -> Sample:
    return Sample(
        prompt=question.text,
        max_tokens=question.limit,
        key=question.key,
        answer=answer,
        loops=loops(question.text, answer),
        source_answer=source_answer,
        source_loops=None if source_answer is None else loops(question.text, source_answer),
    )
