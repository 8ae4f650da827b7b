"""The logits that a build records, for devices to be held to."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.targets import adapter_settings_file

PROBE_FILE = "kiln-probe.npz"
ANSWER_TOKENS = 12
"""The length of the answer that a build records beside the logits."""
MAX_LOGIT_ERROR = 0.05
"""The relative error allowed. float16 gives about 0.01, and a wrong layout or rotation over 0.1."""
MAX_DIVERGENCE = 0.25
"""The KL allowed, for models such as Pythia, whose logits near 800 hide any relative error.

Rounding in float16 gives Pythia a KL under 0.01, and the logits of another position give 5.
"""
ADVICE = "Do not serve it here. Try another --target, and report this with the device's details."
_MOVED = 32
_EFFECT_ERROR = 0.2
"""The share of an adapter's effect by which a device may miss it."""
_LEAST_ROUNDING = 0.02
"""What float16 may move a logit by, even where the base's have the recorded bits."""


@dataclass(frozen=True)
class Probe:
    """The logits that a model's weights give after some tokens."""

    tokens: list[int]
    logits: Array

    def save(self, folder: Path, name: str = PROBE_FILE) -> Path:
        np.savez(folder / name, tokens=self.tokens, logits=self.logits.astype(np.float32))
        return folder / name

    def require(self, logits: Array, what: str) -> tuple[float, float]:
        """Hold another library's logits to these, and return their error and KL."""
        error, kl = relative_error(logits, self.logits), divergence(logits, self.logits)
        if not (error <= MAX_LOGIT_ERROR and kl <= MAX_DIVERGENCE):
            raise CheckError(
                f"{what} differ by {error:.1%} from those that the build recorded, with a KL of "
                f"{kl:.3f}, and {MAX_LOGIT_ERROR:.0%} and {MAX_DIVERGENCE} are allowed. {ADVICE}"
            )
        return error, kl

    @classmethod
    def load(cls, folder: Path, name: str = PROBE_FILE) -> "Probe":
        with np.load(folder / name) as stored:
            return cls(stored["tokens"].tolist(), stored["logits"])


@dataclass(frozen=True)
class AdapterProbe:
    """The few logits that an adapter moves most after some tokens, without it and with it."""

    tokens: list[int]
    ids: list[int]
    base: list[float]
    adapted: list[float]

    @classmethod
    def of(cls, tokens: list[int], base: Array, adapted: Array) -> "AdapterProbe":
        ids = np.argsort(-np.abs(adapted - base), kind="stable")[:_MOVED]
        return cls(tokens, ids.tolist(), base[ids].tolist(), adapted[ids].tolist())

    def save(self, folder: Path, name: str) -> None:
        """Add the probe to the adapter's settings."""
        path = folder / adapter_settings_file(name)
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"probe": asdict(self)}))

    @classmethod
    def load(cls, folder: Path, name: str) -> "AdapterProbe":
        return cls(**json.loads((folder / adapter_settings_file(name)).read_bytes())["probe"])

    def require(self, name: str, base: Array, adapted: Array) -> None:
        """Hold another library's logits to these. Its base's differences show how it rounds."""
        effect = _rms(np.subtract(self.adapted, self.base))
        error, rounding = _rms(adapted[self.ids] - self.adapted), _rms(base[self.ids] - self.base)
        if not error <= _EFFECT_ERROR * effect + 4 * rounding + _LEAST_ROUNDING:
            raise CheckError(
                f"With the adapter {name}, logits are {error:.2g} off those that the build "
                f"recorded, where its whole effect is {effect:.2g}. Do not serve it here. Try "
                "another target, and report this with the device's details."
            )


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def relative_error(got: Array, expected: Array) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def divergence(got: Array, expected: Array) -> float:
    """KL, in nats, of the next token. Unlike the error, it is blind to what all logits share."""
    ours, theirs = (row - np.logaddexp.reduce(row) for row in np.array([got, expected], float))
    return max(float(np.exp(theirs) @ (theirs - ours)), 0.0)
