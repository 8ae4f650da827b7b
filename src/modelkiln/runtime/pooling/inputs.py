"""Turns texts into an embedder's or a reranker's inputs, and its results into scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln._util.text import some
from modelkiln.runtime.chat.chat_config import read_config
from modelkiln.runtime.chat.messages import ConversationError
from modelkiln.runtime.chat.prompter import OverlongError, load_tokenizer
from modelkiln.runtime.pooling.encoder import Input, unit
from modelkiln.runtime.pooling.settings import Pooling, Similarity

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

_CHARACTERS_A_TOKEN = 16


class _Frame(NamedTuple):
    """A post-processor's work on one text or two: a special token, or a text's place, at a time."""

    pieces: list[tuple[int | None, int, int]]
    """The number of the text or else None, the special token's id, and the segment."""

    @classmethod
    def of(cls, sample: "Encoding") -> "_Frame":
        pieces = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        plain = [(text, token if text is None else 0, kind) for text, token, kind in pieces]
        return cls([p for n, p in enumerate(plain) if p[0] is None or p not in plain[:n]])

    @property
    def specials(self) -> int:
        return sum(text is None for text, _, _ in self.pieces)

    def around(self, *texts: list[int]) -> Input:
        ids, types = list[int](), list[int]()
        for text, token, kind in self.pieces:
            ids += [token] if text is None else texts[text]
            types += [kind] * (len(ids) - len(types))
        return Input(ids, types if any(types) else None)


class InputFormat:
    """`truncate` is the most tokens that an input keeps. With None, a long one is refused."""

    def __init__(self, tokenizer: "Tokenizer", pooling: Pooling, task: str, context: int) -> None:
        tokenizer.encode_special_tokens = True  # so a text that spells one stays text
        self.tokenizer, self.pooling, self.task, self.context = tokenizer, pooling, task, context
        self._single, self._pair = (
            _Frame.of(tokenizer.encode("a", other)) for other in (None, "b")
        )

    @classmethod
    def of_folder(cls, folder: Path) -> "InputFormat":
        config = read_config(folder)
        tokenizer = load_tokenizer((folder / "tokenizer.json").read_text(encoding="utf-8"))
        pooling = Pooling(**config["pooling"])
        return cls(tokenizer, pooling, config["model_task"], config["context_window_size"])

    def _tokens(self, text: str) -> list[int]:
        """A text's tokens or, of one that has far too many, more than enough to fill an input."""
        length = _CHARACTERS_A_TOKEN * self.context
        while True:
            part = text[-length:] if self.pooling.truncates_left else text[:length]
            try:
                part.encode()
            except UnicodeEncodeError:
                raise ConversationError("A text is not Unicode. Send it as UTF-8.") from None
            cased = part.lower() if self.pooling.lowercase else part
            ids = self.tokenizer.encode_batch_fast([cased], add_special_tokens=False)[0].ids
            if length >= len(text) or len(ids) > 2 * self.context:
                return list(ids)
            length *= 2

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self.pooling.truncates_left else ids[:count]

    def _framed(self, frame: _Frame, texts: list[list[int]], truncate: int | None) -> Input:
        room = min(truncate or self.context, self.context) - frame.specials
        if sum(map(len, texts)) > room:
            if not truncate or room < len(texts):
                raise OverlongError(
                    f"An input has more than {room + frame.specials} tokens. Shorten it, or ask "
                    "for truncation with a truncate_prompt_tokens of -1."
                )
            # The longer text is cut first, as transformers does it.
            shorter = min(map(len, texts), default=0) if texts[1:] else 0
            counts = [min(shorter, room // 2), room - min(shorter, room // 2)]
            if not texts[1:] or len(texts[0]) > len(texts[1]):
                counts.reverse()
            texts = list(map(self._cut, texts, counts))
        if not (framed := frame.around(*texts)).ids:
            raise ConversationError("An input is empty. Give it some text.")
        return framed

    def _prompt(self, name: str | None) -> str:
        prompts, usual = self.pooling.prompts, self.pooling.default_prompt_name
        if name and name not in prompts and name not in ("query", "document"):
            known = some(sorted(prompts)) or "none"
            raise ConversationError(f"This model has no prompt {name[:100]!r}. It has {known}.")
        return prompts.get(name or usual or "", "")

    def text(self, text: str, prompt_name: str | None = None, truncate: int | None = None) -> Input:
        """An embedder's input. `query` and `document` name its prompts for those, if it has any."""
        prompt = self._prompt(prompt_name)
        framed = self._framed(self._single, [self._tokens(prompt + text)], truncate)
        if self.pooling.include_prompt or not prompt:
            return framed
        ends_in_special = self._single.pieces[-1][0] is None
        length = len(self._tokens(prompt)) + self._single.specials - ends_in_special
        return framed._replace(unpooled=length)

    def tokens(self, ids: list[int], truncate: int | None = None) -> Input:
        """An input that is given as token ids. Nothing is added to those."""
        if max(ids, default=0) >= (count := self.tokenizer.get_vocab_size()):
            raise ConversationError(
                f"This model's tokens are 0 to {count - 1}. Send text, or ids of its own tokenizer."
            )
        return self._framed(_Frame([(0, 0, 0)]), [ids], truncate)

    def ranking(
        self, query: str, documents: Sequence[str], truncate: int | None = None
    ) -> list[Input]:
        """The inputs from whose results `scores` gives each document's relevance to a query."""
        if self.task == "embedding":
            named = [(query, "query"), *((document, "document") for document in documents)]
            return [self.text(*pair, truncate) for pair in named]
        asked = self._tokens(self._prompt(None) + query)
        return [self._framed(self._pair, [asked, self._tokens(d)], truncate) for d in documents]

    def scores(self, rows: Array) -> Array:
        if self.task != "embedding":
            return rows[:, 0]
        return similarities(self.vectors(rows), self.pooling.similarity)[1:]

    def vectors(self, rows: Array, dimensions: int | None = None) -> Array:
        """Whole vectors, cut to the dimensions that are asked for or else to the model's own."""
        if not (count := dimensions or self.pooling.truncate_dim) or count >= rows.shape[1]:
            return rows
        return unit(rows[:, :count]) if self.pooling.normalize else rows[:, :count]


def similarities(vectors: Array, kind: Similarity) -> Array:
    """How alike the first vector is to each."""
    if kind in ("euclidean", "manhattan"):
        return np.asarray(-np.linalg.norm(vectors - vectors[0], 2 if kind == "euclidean" else 1, 1))
    vectors = unit(vectors) if kind == "cosine" else vectors
    return np.asarray(vectors @ vectors[0])
