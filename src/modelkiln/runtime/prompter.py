"""Turns a conversation into tokens, given MLC's `conv_template` and a tokenizer."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from modelkiln.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

SYSTEM = "{system_message}"
EXTRAS = "modelkiln"
"""The key, in a template, of what MLC's format cannot express. Its engine passes over it."""
_Parts = list[tuple[str, bool]]


def load_tokenizer(content: str) -> "Tokenizer":
    from tokenizers import Tokenizer  # converting imports this module, and needs none

    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"tokenizer.json does not load: {error}. Fetch it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@dataclass(frozen=True)
class Turn:
    role: Literal["user", "assistant"]
    content: str


class Prompter:
    def __init__(self, template: dict[str, Any], tokenizer: "Tokenizer") -> None:
        self.template, self.tokenizer = template, tokenizer
        self._extras: dict[str, Any] = template.get(EXTRAS, {})
        added = tokenizer.get_added_tokens_decoder()
        self._special = {number for number, token in added.items() if token.special}

    def encode(self, content: str) -> list[int]:
        return list(self.tokenizer.encode(content, add_special_tokens=False).ids)

    def _parts(self, turns: Sequence[Turn], system: str | None) -> Iterator[tuple[str, bool]]:
        """The prompt as MLC's engine puts it together, and whether each part is a person's text."""
        template, roles = self.template, self.template["roles"]
        message = template["system_message"] if system is None else system
        opening = self._filled(template["system_template"], "system", message, theirs=bool(system))
        first_role = template["add_role_after_system_message"] or not any(p for p, _ in opening)
        if self._extras:
            exact = self._exact_opening(turns, system)
            opening, first_role = (exact, False) if exact else (opening, first_role)
        yield from opening
        last_user = max((n for n, turn in enumerate(turns) if turn.role == "user"), default=0)
        for number, turn in enumerate(turns):
            if number or first_role:
                yield roles[turn.role] + template["role_content_sep"], False
            if (
                number == last_user
                and (system is not None or message)
                and self._extras.get("last_system")
            ):
                yield from self._filled(
                    self._extras["last_system"], "system", message, theirs=bool(system)
                )
            content = turn.content
            earlier_answer = turn.role == "assistant" and number < last_user
            if (
                earlier_answer
                and template.get("strip_reasoning_in_history")
                and "</think>" in content
            ):
                content = content.rpartition("</think>")[2]
                content = content if self._extras.get("keeps_gap") else content.lstrip("\n")
            yield from self._filled(template["role_templates"][turn.role], turn.role, content)
            yield template["seps"][-1 if turn.role == "assistant" else 0], False
        yield roles["assistant"] + template["role_empty_sep"], False

    def _exact_opening(self, turns: Sequence[Turn], system: str | None) -> _Parts | None:
        """The model's own, with the first role, where it has one for this conversation."""
        message, without = self.template["system_message"], self._extras["without_system"]
        absent = system is None and not message and without is not None
        form = without if absent or self._extras["last_system"] else self._extras["with_system"]
        if form is None or not turns or turns[0].role != "user":
            return None
        for fixed, today in self._extras["dates"].items():
            message = message.replace(fixed, time.strftime(today))
            form = form.replace(fixed, time.strftime(today))
        given = message if system is None else system
        return self._filled(form, "system", given, theirs=bool(system))

    def _filled(self, form: str, slot: str, content: str, *, theirs: bool = True) -> _Parts:
        before, found, after = form.partition(f"{{{slot}_message}}")
        content = content.strip() if theirs and slot in self._extras.get("trimmed", ()) else content
        after = after.replace("{function_string}", "")
        return [(before, False), (content if found else "", theirs), (after, False)]

    def render(self, turns: Sequence[Turn], system: str | None = None) -> str:
        return "".join(part for part, _ in self._parts(turns, system))

    @property
    def prefix(self) -> list[int]:
        return list(self.template.get("system_prefix_token_ids") or [])

    @cached_property
    def _speller(self) -> "Tokenizer":
        speller = load_tokenizer(self.tokenizer.to_str())
        speller.encode_special_tokens = True
        return speller

    def _encoding(self, content: str) -> "Encoding":
        """Unlike `encode`, this lets a server's other threads run."""
        return self.tokenizer.encode_batch([content], add_special_tokens=False)[0]

    def bare_prompt(self, content: str) -> list[int]:
        bos = self._extras.get("bos")  # where the template has it as text
        return (self.prefix if bos is None else [bos]) + self._encoding(content).ids

    def prompt_of(self, turns: Sequence[Turn], system: str | None = None) -> list[int]:
        """A special token that a message spells out stays text, so it cannot end its own turn.

        A template with no roles has no turns, and there the text is the whole prompt.
        """
        whole, theirs = "", bytearray()
        for part, is_theirs in self._parts(turns, system):
            whole += part
            theirs += bytes([is_theirs and any(self.template["roles"].values())]) * len(part)
        encoded, ids = self._encoding(whole), self.prefix
        for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            spelled = token in self._special and whole[start:end]
            if spelled and theirs[end - (len(spelled.lstrip()) or 1)]:
                ids += self._speller.encode(spelled, add_special_tokens=False).ids
            else:
                ids.append(token)
        return ids

    def prompt(self, question: str) -> list[int]:
        return self.prompt_of([Turn("user", question)])
