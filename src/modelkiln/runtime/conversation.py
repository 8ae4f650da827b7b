"""A conversation with a delivered folder."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from modelkiln.errors import InputError
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.image_processor import Tile
from modelkiln.runtime.chat.messages import Message
from modelkiln.runtime.chat.picture import data_url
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
        images: Sequence[Path] = (),
    ) -> None:
        """Load a folder. Given the `only_question`, the KV cache is made just large enough.

        The `images` go before the first question, and before the first after each reset.
        """
        self._images = [{"type": "image_url", "image_url": data_url(path)} for path in images]
        self.turns: list[Message] = []
        checked = check_folder(folder, wanted, public_key)
        self._adapter, adapters = adapter, checked.only_adapter(adapter)
        self._dialogue, self._system, self._seed = Dialogue(folder, adapters), system, seed
        self._sampling = sampling.over(self._dialogue.sampling)
        # As in transformers, nothing is drawn unless the version or the user asks for it.
        self._sampling.do_sample = bool(self._sampling.do_sample)
        self._limit = self._sampling.max_new_tokens = self._sampling.max_new_tokens or _LIMIT
        room = _HISTORY
        if only_question is not None or images:
            prompt, _ = self._prompt([self._message(only_question or "")])
            require_room(prompt, self._dialogue.context)
            room = len(prompt) + (_HISTORY if only_question is None else 0)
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

    def _message(self, question: str) -> Message:
        try:
            f"{self._system}{question}".encode()
        except UnicodeEncodeError:
            raise InputError("The message is not UTF-8. Convert it, as with `iconv`.") from None
        if self._images and not self.turns:
            return {"role": "user", "content": [*self._images, {"type": "text", "text": question}]}
        return {"role": "user", "content": question}

    def _prompt(self, messages: list[Message]) -> tuple[list[int], list[Tile]]:
        if self._system is not None:
            messages = [{"role": "system", "content": self._system}, *messages]
        return self._dialogue.of_adapter(self._adapter).prompt_with_tiles(messages)

    def ask(self, question: str) -> Generator[Delta, None, None]:
        """Stream an answer, forgetting the earliest turns if the context is full."""
        dialogue, max_model_len, turns = (
            self._dialogue,
            self._engine.model.max_model_len,
            self.turns,
        )
        room = max_model_len - min(self._limit, max_model_len // 2)
        prompt, tiles = self._prompt([*turns, message := self._message(question)])
        while len(prompt) > room and turns:
            prompt, tiles = self._prompt([*(turns := turns[2:]), message])
        require_room(prompt, max_model_len)
        if len(turns) < len(self.turns):
            log.info("The context is full, so the earliest turns are forgotten.")
        sampler = Sampler(self._sampling, prompt, dialogue.stop_ids, self._seed)
        request = Request(
            prompt, self._limit, sampler, dialogue.detokenizer(), adapter=self._adapter, tiles=tiles
        )
        thinking = ReasoningParser(dialogue.tokenizer, prompt)
        turn = {"role": "assistant", "content": ""}
        self.turns = [*turns, message, turn]
        with closing(self._engine.generate(request)) as outputs:
            for output in outputs:
                delta = thinking.add(output.text, last=bool(output.finish_reason))
                turn["content"] += delta.content
                yield delta
        if output.finish_reason == "length" and not turn["content"]:
            log.warning("The answer had not begun at the limit. Give more --max-tokens.")
