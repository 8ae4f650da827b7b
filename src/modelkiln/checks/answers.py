"""The questions that a version is asked, and what is wrong with its answers."""

import math
import re
import unicodedata
from dataclasses import dataclass

from modelkiln._util.text import digest
from modelkiln.errors import CheckError, InputError
from modelkiln.manifest import PromptCheck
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
_SPACED = r"[^\W_\u0e00-\U0010ffff]"
"""A letter or digit of the scripts that put spaces between words."""
_WORD = re.compile(rf"{_SPACED}+|\S")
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
    weights = sum(math.prod(param.shape) for param in design.decoder.params())
    count = len(QUESTIONS) if weights < 16e9 else 2
    return [(text, 64 if weights < 4e9 else 32) for text in QUESTIONS[:count]]


def _require_room_after_system_message(prompter: Prompter, context: int) -> None:
    """Refuse a system message that leaves no room for a short question and its answer."""
    if prompter.template["system_message"]:
        taken = len(prompter.prompt("Hi"))
        if taken + ANSWER_TOKENS > context:
            raise InputError(
                f'With the system message, the prompt "Hi" takes {taken} tokens, and the context '
                f"has {context}, so no request could be answered. Give a shorter system_message, "
                "or a longer context."
            )


def questions(
    prompter: Prompter, context: int, own: list[PromptCheck], design: Design | None
) -> list[Question]:
    """The task's own questions and, given a design, the standard ones that fit the context."""
    _require_room_after_system_message(prompter, context)
    asked = [Question(c.prompt, prompter.prompt(c.prompt), c.max_tokens) for c in own]
    for question in asked:
        if len(question.tokens) + question.limit > context:
            raise InputError(
                f"The prompt {question.text[:60]!r} takes {len(question.tokens)} tokens and its "
                f"answer {question.limit}, and the context has {context}. Shorten it, or lower "
                "its max_tokens."
            )
    for text, limit in _ordinary(design) if design else ():
        tokens = prompter.prompt(text)
        if len(tokens) < context:
            asked.append(Question(text, tokens, min(limit, context - len(tokens))))
    return list({question.key: question for question in asked}.values())


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")


def loops(question: str, answer: str) -> bool:
    """Whether an answer goes round in circles, or only gives its question back."""
    pieces = _WORD.findall(_folded(answer))
    words = [piece for piece in pieces if piece.isalnum()]
    asked = [piece for piece in _WORD.findall(_folded(question)) if piece.isalnum()]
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


def holds(answer: str, phrase: str) -> bool:
    """Whether an answer has a phrase as whole words, in any case and with any spaces."""
    wanted = _folded(phrase).split()
    before = f"(?<!{_SPACED})" if re.match(_SPACED, wanted[0][0]) else ""
    after = f"(?!{_SPACED})" if re.match(_SPACED, wanted[-1][-1]) else ""
    return bool(re.search(before + r"\s+".join(map(re.escape, wanted)) + after, _folded(answer)))


def answer_to(check: PromptCheck, samples: list[Sample]) -> Sample | None:
    asked = (check.prompt, check.max_tokens)
    return next((s for s in samples if (s.prompt, s.max_tokens) == asked), None)


def _faults(check: PromptCheck, answer: str) -> list[str]:
    lacked = [f"lacks {word!r}" for word in check.must_contain if not holds(answer, word)]
    return lacked + [f"holds {word!r}" for word in check.must_not_contain if holds(answer, word)]


def require_answers(own: list[PromptCheck], samples: list[Sample]) -> None:
    for check in own:
        if (given := answer_to(check, samples)) is None:
            raise CheckError(
                "The task has prompts, and none of its libraries can run on this builder. Add "
                "a target that can, or remove the prompts."
            )
        if faults := _faults(check, given.answer):
            remedy = "Calibrate it, choose a finer quantization, or change the prompt's words."
            if given.source_answer is not None and _faults(check, given.source_answer):
                remedy = (
                    f"The source fails too, with {given.source_answer[:300]!r}, so change the "
                    "model or the prompt."
                )
            raise CheckError(
                f"The answer to {check.prompt[:200]!r} {' and '.join(faults)}: "
                f"{given.answer[:300]!r}. {remedy}"
            )
