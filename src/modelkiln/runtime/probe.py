"""The logits that a build records, for devices to be held to."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelkiln._util.tensors import Array

PROBE_FILE = "kiln-probe.npz"
ANSWER_TOKENS = 12
"""The length of the answer that a build records beside the logits."""
MAX_LOGIT_ERROR = 0.05
"""The relative error allowed. float16 gives about 0.01, and a wrong layout or rotation over 0.1."""
MAX_DIVERGENCE = 0.25
"""The KL allowed, for models such as Pythia, whose logits near 800 hide any relative error.

Rounding in float16 gives Pythia a KL under 0.01, and the logits of another position give 5.
"""


@dataclass(frozen=True)
class Probe:
    """The logits that a model's weights give after some tokens."""

    tokens: list[int]
    logits: Array

    def save(self, folder: Path) -> Path:
        np.savez(folder / PROBE_FILE, tokens=self.tokens, logits=self.logits.astype(np.float32))
        return folder / PROBE_FILE

    @classmethod
    def load(cls, folder: Path) -> "Probe":
        with np.load(folder / PROBE_FILE) as stored:
            return cls(stored["tokens"].tolist(), stored["logits"])


def relative_error(got: Array, expected: Array) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def divergence(got: Array, expected: Array) -> float:
    """KL, in nats, of the next token. Unlike the error, it is blind to what all logits share."""
    ours, theirs = (row - np.logaddexp.reduce(row) for row in np.array([got, expected], float))
    return max(float(np.exp(theirs) @ (theirs - ours)), 0.0)
