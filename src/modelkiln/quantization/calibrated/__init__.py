"""Quantizes so that the model's outputs on some text stay close to the source's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from modelkiln import families
from modelkiln._util.tensors import Tensor
from modelkiln.errors import InputError, KilnError
from modelkiln.families import Transformer
from modelkiln.manifest import names
from modelkiln.quantization.base import Finished, Method
from modelkiln.quantization.calibrated import cost
from modelkiln.reference import conversations, texts
from modelkiln.reference.process import with_torch
from modelkiln.runtime.shards import weight_files
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.source.vocabulary import read_vocabulary

TOKENS = 16384
"""The most tokens that are taken from a calibration text."""
CHAT_TOKENS = 1536
"""The most that are taken from the conversations."""
WRITTEN = {"light": 0, "full": 16384}
"""The tokens that the model adds of its own, at each effort."""
_CHARACTERS = 3.5
"""The characters in a token, for estimates."""


@dataclass(frozen=True)
class Calibrated(Method):
    """Rotation, smoothing and GPTQ, on a calibration text and on conversations."""

    text_file: Path | None = None
    """The calibration text. None is the one that ships."""
    effort: Literal["light", "full"] = "light"
    label: str = "calibrating"
    """What its progress is shown under."""
    limit: float | None = None
    """The seconds that calibrating may take. It fails as soon as it sees that it needs more."""
    budget: int | None = None
    """The bytes within which q4f16_mix chooses each matrix's bits."""

    name = "calibrated"
    revision = 3
    step = "calibrate"
    quantizations = names.CALIBRATED_QUANTIZATIONS

    @classmethod
    def variants(cls, calibration_text: Path | None) -> list[Method]:
        return [cls(calibration_text, "full"), cls(calibration_text, "light")]

    def fallback(self) -> Method | None:
        return replace(self, effort="light") if self.effort == "full" else None

    def for_build(self, name: str, seconds: float | None) -> Method:
        return replace(self, label=f"{name}: calibrate", limit=seconds)

    def within(self, budget: int | None) -> Method:
        return replace(self, budget=budget)

    def key(self) -> str:
        own = f" and {WRITTEN[self.effort]} tokens of its own" if WRITTEN[self.effort] else ""
        return self.text_sha256() + own + (f" within {self.budget}" if self.budget else "")

    def text_sha256(self) -> str:
        return texts.calibration(self.text_file).sha256

    def _tokens(self) -> tuple[int, int]:
        given = len(texts.calibration(self.text_file).content.encode()) / _CHARACTERS
        return min(int(given), TOKENS) + CHAT_TOKENS // 2, WRITTEN[self.effort]

    def work(self, transformer: Transformer) -> float:
        return sum(cost.work(transformer, *self._tokens(), mix=bool(self.budget)).values())

    def memory(self, transformer: Transformer) -> int:
        return cost.memory(transformer, *self._tokens(), mix=bool(self.budget))

    def write(
        self,
        source: Source,
        quantization: str,
        folder: Path,
        settings: Settings,
        finished: Finished,
    ) -> None:
        if not (find_spec("torch") and find_spec("transformers")):
            raise InputError(
                "Calibrating needs torch. Install modelkiln's `quality` extra, or run `make setup`."
            )
        transformer = families.describe(source.config)
        vocabulary = read_vocabulary(source, transformer.vocab_size)
        content = texts.calibration(self.text_file).content
        tokens = vocabulary.loaded.encode(content, add_special_tokens=False).ids
        # Attention sinks into a prompt's first token, so a BOS that prompts lack must not stand in.
        prefix = vocabulary.start
        length = min(texts.SEQUENCE, transformer.context)
        sequences = texts.sequences(tokens, prefix, length, TOKENS)
        chats, length = conversations.tokens(vocabulary), len(sequences[0])
        if len(chats) >= length:
            chats = chats[len(prefix) :] if chats[: len(prefix)] == prefix else chats
            sequences += texts.sequences(chats, prefix, length, CHAT_TOKENS)
        dataset = (sequences, WRITTEN[self.effort], tuple(prefix), vocabulary.active_size)
        call = partial(
            self._run, transformer, source.tensors(), quantization, folder, settings, dataset
        )
        with_torch(call, "Calibrating")
        for path in weight_files(folder):
            finished(path)

    def _run(
        self,
        transformer: Transformer,
        tensors: Mapping[str, Tensor],
        quantization: str,
        folder: Path,
        settings: Settings,
        dataset: tuple[list[list[int]], int, tuple[int, ...], int],
    ) -> None:
        import torch

        from modelkiln.quantization.calibrated.model import Calibration, CalibrationSet

        calibration = Calibration(transformer, tensors, quantization, folder, settings, self.budget)
        try:
            calibration.run(CalibrationSet(*dataset), self.label, self.limit)
        except torch.OutOfMemoryError:
            raise KilnError(
                "Calibrating needs more memory than this GPU has. Use a larger one."
            ) from None
