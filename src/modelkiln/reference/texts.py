"""The texts to calibrate on and to measure with: the user's, or those that ship.

The shipped ones are model-written for this project, and share no passage or topic.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from modelkiln._util import text
from modelkiln.errors import InputError

SEQUENCE = 256
_SHIPPED = Path(__file__).with_name("data")
_MIN_CHARACTERS = 500


@dataclass(frozen=True)
class Text:
    name: str
    content: str

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content.encode()).hexdigest()


def _load(path: Path | None, shipped: str) -> Text:
    file = path or _SHIPPED / f"{shipped}.txt"
    content = text.read_text(file, f"{shipped} text").replace("\r\n", "\n")
    if "\0" in content:
        where = text.position(content.partition("\0")[0])
        raise InputError(
            f"{file}:{where}: the {shipped} text has a NUL character, so it is not plain text in "
            "one encoding. Save it with the encoding UTF-8."
        )
    if len(content.strip()) < _MIN_CHARACTERS:
        raise InputError(f"The {shipped} text {file} is too short. Give several thousand words.")
    return Text(file.name if path else f"modelkiln's {shipped} text (model-written)", content)


def evaluation(path: Path | None) -> Text:
    return _load(path, "evaluation")


def calibration(path: Path | None) -> Text:
    return _load(path, "calibration")


def sequences(tokens: list[int], prefix: list[int], length: int, budget: int) -> list[list[int]]:
    """Pieces of equal length, each after the model's BOS. A long text is sampled evenly."""
    step = max(min(length - len(prefix), len(tokens)), 2)
    starts = range(0, len(tokens) - step + 1, step)
    count = min(len(starts), max(budget // length, 1))
    chosen = [starts[i * len(starts) // count] for i in range(count)]
    return [prefix + tokens[start : start + step] for start in chosen]
