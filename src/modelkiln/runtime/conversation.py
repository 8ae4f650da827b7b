"""A conversation with a delivered folder."""

import logging
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from modelkiln.errors import InputError
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.messages import Message
from modelkiln.runtime.chat.reasoning import Delta, ReasoningParser
from modelkiln.runtime.engine.request import Request, require_room
from modelkiln.runtime.engine.sampling import Sampler
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.folder import check_folder, open_model

log = logging.getLogger(__name__)
_HISTORY = 4096
"""The tokens that a conversation keeps, at most. The KV cache is made for them at the start."""
_LIMIT = 256
"""The longest answer, unless the user or the version gives one."""


class Conversation:
    def __init__(
        self,
        folder: Path,
        wanted: str | None,
        public_key: Path | None,
        *,
        system: str | None,
        sampling: Sampling,
        seed: int | None = None,
        threads: int,
        only_question: str | None = None,
        speculation: bool = True,
        adapter: str | None = None,
    ) -> None:
        """Load a folder. Given the `only_question`, the KV cache is made just large enough."""
        self.turns: list[Message] = []
        checked = check_folder(folder, wanted, public_key)
        self._adapter, adapters = adapter, checked.only_adapter(adapter)
        self._dialogue, self._system, self._seed = Dialogue(folder, adapters), system, seed
        self._sampling = sampling.over(self._dialogue.sampling)
        # As in transformers, nothing is drawn unless the version or the user asks for it.
        self._sampling.do_sample = bool(self._sampling.do_sample)
        self._limit = self._sampling.max_new_tokens = self._sampling.max_new_tokens or _LIMIT
        room = _HISTORY
        if only_question is not None:
            prompt = self._prompt([], only_question)
            require_room(prompt, self._dialogue.context)
            room = len(prompt)
        capacity, draft = room + self._limit, speculation and checked.has_draft
        model = open_model(
            folder,
            checked.target,
            threads=threads,
            capacity=capacity,
            draft=draft,
            adapters=adapters,
        )
        self._engine = Engine(model, self._dialogue.stop_ids, speculation=speculation)

    def _prompt(self, turns: list[Message], question: str) -> list[int]:
        try:
            f"{self._system}{question}".encode()
        except UnicodeEncodeError:
            raise InputError("The message is not UTF-8. Convert it, as with `iconv`.") from None
        messages = [*turns, {"role": "user", "content": question}]
        if self._system is not None:
            messages.insert(0, {"role": "system", "content": self._system})
        return self._dialogue.of_adapter(self._adapter).chat_prompt(messages)

    def ask(self, question: str) -> Generator[Delta, None, None]:
        """Stream an answer, forgetting the earliest turns if the context is full."""
        dialogue, max_model_len, turns = (
            self._dialogue,
            self._engine.model.max_model_len,
            self.turns,
        )
        room = max_model_len - min(self._limit, max_model_len // 2)
        while len(prompt := self._prompt(turns, question)) > room and turns:
            turns = turns[2:]
        require_room(prompt, max_model_len)
        if len(turns) < len(self.turns):
            log.info("The context is full, so the earliest turns are forgotten.")
        sampler = Sampler(self._sampling, prompt, dialogue.stop_ids, self._seed)
        request = Request(
            prompt, self._limit, sampler, dialogue.detokenizer(), adapter=self._adapter
        )
        thinking = ReasoningParser(dialogue.tokenizer, prompt)
        turn = {"role": "assistant", "content": ""}
        self.turns = [*turns, {"role": "user", "content": question}, turn]
        with closing(self._engine.generate(request)) as outputs:
            for output in outputs:
                delta = thinking.add(output.text, last=bool(output.finish_reason))
                turn["content"] += delta.content
                yield delta
        if output.finish_reason == "length" and not turn["content"]:
            log.warning("The answer had not begun at the limit. Give more --max-tokens.")
