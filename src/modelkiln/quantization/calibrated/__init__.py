"""Quantizes so that the model's outputs on some text stay close to the source's."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from modelkiln import families
from modelkiln.errors import InputError
from modelkiln.families import Decoder
from modelkiln.manifest import names
from modelkiln.quantization.base import Finished, Method
from modelkiln.reference import texts
from modelkiln.reference.process import with_torch
from modelkiln.runtime.shards import weight_files
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.source.vocabulary import read_vocabulary

TOKENS = 16384


@dataclass(frozen=True)
class Calibrated(Method):
    text_file: Path | None = None
    """None is the text that ships."""

    name = "calibrated"
    revision = 1
    step = "calibrate"
    quantizations = names.CALIBRATED_QUANTIZATIONS
    needs_torch = True

    def text_sha256(self) -> str:
        return texts.calibration(self.text_file).sha256

    def memory(self, decoder: Decoder) -> int:
        """Copies of a layer, the moments of its widest input, the output layer, and torch."""
        widest = max(layer.mlp.intermediate for layer in decoder.layers)
        table = decoder.vocab_size * decoder.hidden
        return 16 * decoder.largest_layer + 40 * widest**2 + 16 * table + 4 * 2**30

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
        sequences = self._sequences(source)
        arguments = (source.config, source.tensors(), quantization, folder, sequences, settings)
        with_torch(partial(_calibrate, *arguments), "Calibrating")
        for path in weight_files(folder):
            finished(path)

    def _sequences(self, source: Source) -> list[list[int]]:
        decoder = families.describe(source.config)
        vocabulary = read_vocabulary(source, decoder.vocab_size)
        content = texts.calibration(self.text_file).content
        tokens = vocabulary.loaded.encode(content, add_special_tokens=False).ids
        prefix = [] if vocabulary.bos is None else [vocabulary.bos]
        return texts.sequences(tokens, prefix, min(texts.SEQUENCE, decoder.context), TOKENS)


def _calibrate(*arguments: Any) -> None:
    from modelkiln.quantization.calibrated.layers import calibrate

    calibrate(*arguments)
