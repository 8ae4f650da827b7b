"""A conversation with a delivered folder."""

import logging
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from modelkiln.errors import InputError
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.runtime.engine import Engine, Request, require_room
from modelkiln.runtime.folder import choose_target, open_model
from modelkiln.runtime.prompter import Turn
from modelkiln.runtime.sampling import Sampler, Sampling

log = logging.getLogger(__name__)
_HISTORY = 4096
"""The tokens that a conversation keeps, at most. The KV cache is made for them at the start."""


class Conversation:
    def __init__(
        self,
        folder: Path,
        wanted: str | None,
        *,
        system: str | None,
        limit: int,
        sampling: Sampling,
        threads: int,
        only_question: str | None = None,
    ) -> None:
        """Given its `only_question`, it takes just the memory for that."""
        self.turns: list[Turn] = []
        self._dialogue, target = Dialogue(folder), choose_target(folder, wanted)
        self._system, self._limit, self._sampling = system, limit, sampling
        room = _HISTORY
        if only_question is not None:
            prompt = self._prompt([], only_question)
            require_room(prompt, self._dialogue.context)
            room = len(prompt)
        model = open_model(folder, target, threads=threads, capacity=room + limit)
        self._engine = Engine(model, self._dialogue.stop_ids)

    def _prompt(self, turns: list[Turn], question: str) -> list[int]:
        try:
            f"{self._system}{question}".encode()
        except UnicodeEncodeError:
            raise InputError("The message is not UTF-8. Convert it, as with `iconv`.") from None
        return self._dialogue.prompt_of([*turns, Turn("user", question)], self._system)

    def ask(self, question: str) -> Generator[str, None, None]:
        """The earliest turns are forgotten as the context fills. A refused question is no turn."""
        longest, turns = self._engine.model.longest, self.turns
        room = longest - min(self._limit, longest // 2)
        while len(prompt := self._prompt(turns, question)) > room and turns:
            turns = turns[2:]
        require_room(prompt, longest)
        if len(turns) < len(self.turns):
            log.info("The context is full, so the earliest turns are forgotten.")
        request = Request(prompt, self._limit, Sampler(self._sampling), self._dialogue.answer())
        said = ""
        try:
            with closing(self._engine.alone(request)) as pieces:
                for piece in pieces:
                    said += piece
                    yield piece
        finally:
            self.turns = [*turns, Turn("user", question), Turn("assistant", said)]
