"""What calibration did to a model's basis, kept so that an adapter can go through the same.

A matrix's columns are multiplied by the gains of its norm, rotated, and divided by smoothing's
factors. Its rows are rotated, and multiplied by the factors of the matrix that reads them.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.families import Transformer
from modelkiln.families.layer import BY_HEAD, SPLIT
from modelkiln.runtime.engine.lora import LowRank
from modelkiln.weights.lora import Module

BASIS_FILE = "kiln-basis.npz"
_MIXER_INPUTS = (*SPLIT, *BY_HEAD, "conv_in", "gate")


@dataclass
class ChangeOfBasis:
    """With no `arrays`, it changes nothing, as for plain weights. They are, by key:

    - `stream`, the rotation of the residual stream, and `values.D`, that of heads of D values;
    - `head`, the factors that went from the final norm into the output layer;
    - `N.ROLE.gains` and `N.ROLE.bias`, of the norm that went into a matrix of layer N;
    - `N.ROLE.smoothing`, the divisors of its columns, and `N.ROLE.stretch`, factors on its rows.
    """

    arrays: dict[str, Array] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        """A rotation is rounded as an adapter will be, which halves the file."""
        rounded = {k: a.astype(np.float16) if a.ndim == 2 else a for k, a in self.arrays.items()}
        np.savez(folder / BASIS_FILE, allow_pickle=False, **rounded)

    @classmethod
    def load(cls, folder: Path) -> "ChangeOfBasis":
        with np.load(folder / BASIS_FILE) as stored:
            return cls({key: array.astype(np.float64) for key, array in stored.items()})

    def apply(self, transformer: Transformer, module: Module, own: LowRank) -> LowRank:
        """A module's low-rank term, in the basis of the stored weights."""
        if not self.arrays:
            return own
        if (layer := module.param.layer) is None:
            return LowRank(self._rotated(own.a * self.arrays.get("head", 1)), own.b, own.bias)
        role = "qkv" if module.param.role in _MIXER_INPUTS else module.param.role
        if role not in ("qkv", "out", "up", "down"):
            return own
        a, b, bias, get = own.a, own.b.T, own.bias, self.arrays.get
        attention = transformer.attentions.get(layer)

        def turned(heads: Array) -> Array:
            if not (attention and attention.passes_rotation):
                return heads
            turn = self.arrays[f"values.{attention.head_dim}"]
            return (heads.reshape(len(heads), -1, len(turn)) @ turn.T).reshape(heads.shape)

        if role in ("qkv", "up"):
            if (shift := get(f"{layer}.{role}.bias")) is not None:
                bias = bias + a @ shift
            a = self._rotated(a * get(f"{layer}.{role}.gains", 1))
        else:
            a = turned(a) if role == "out" else a
            b = self._rotated(b * get(f"{layer}.{role}.stretch", 1))
        # The values are the last rows of their matrix, and so are those that a gate multiplies.
        is_last, b = module.first_row + module.rows == module.param.shape[0], b.copy()
        if attention and is_last and module.param.role in ("qkv", "value"):
            shape = (attention.kv_heads, -1, attention.head_dim)
            factors = self.arrays[f"{layer}.out.smoothing"].reshape(shape)[:, 0].ravel()
            b[:, -len(factors) :] = turned(b[:, -len(factors) :]) * factors
        elif is_last and role == "up":
            factors = self.arrays[f"{layer}.down.smoothing"]
            b[:, -len(factors) :] *= factors
        return LowRank(a / self.arrays[f"{layer}.{role}.smoothing"], b.T, bias)

    def embeddings(self, rows: Array, *, tied: bool) -> Array:
        """Inputs of the first layer, as the table's own rows were changed."""
        return self._rotated(rows * self.arrays.get("head", 1) if tied else rows)

    def _rotated(self, states: Array) -> Array:
        return states @ self.arrays["stream"].T if "stream" in self.arrays else states
