"""Rotary position embeddings. Each kind of scaling comes down to a table of frequencies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modelkiln.errors import InputError


@dataclass(frozen=True)
class Rope:
    theta: float
    dim: int
    """How many of a head's values are rotated."""
    scaling: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            self.table(1)
            self.table(2**31)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise InputError(
                f"config.json has incomplete {self.kind} rope settings ({error!r}). Check them."
            ) from None

    @property
    def kind(self) -> str:
        return str(self.scaling.get("rope_type", "default"))

    def table(self, context: int) -> tuple[list[float], float]:
        """The angle per position of each pair of values, and the factor on cosine and sine."""
        base = [self.theta ** (-i / self.dim) for i in range(0, self.dim, 2)]
        if self.kind == "default":
            return base, 1.0
        if self.kind == "linear":
            return [angle / self.scaling["factor"] for angle in base], 1.0
        if self.kind == "proportional":  # the whole head's angles, of which the last ones are 0
            turned = int(self.scaling["share"] * self.dim // 2)
            factor = self.scaling.get("factor", 1)
            return [angle / factor * (i < turned) for i, angle in enumerate(base)], 1.0
        trained = self.scaling["original_max_position_embeddings"]
        if self.kind == "longrope":
            factors = self.scaling["long_factor" if context > trained else "short_factor"]
            given = self.scaling.get("factor")
            stretch = given or self.scaling["max_position_embeddings"] / trained
            gain = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(trained))
            angles = [angle / factor for angle, factor in zip(base, factors, strict=True)]
            return angles, self.scaling.get("attention_factor") or gain
        factor = self.scaling["factor"]
        if self.kind == "llama3":
            low, high = self.scaling["low_freq_factor"], self.scaling["high_freq_factor"]
            kept = [(trained * angle / math.tau - low) / (high - low) for angle in base]
            gain = 1.0
        else:
            fast = self._pair_that_turns(self.scaling.get("beta_fast") or 32, trained)
            slow = self._pair_that_turns(self.scaling.get("beta_slow") or 1, trained)
            if self.scaling.get("truncate", True):
                fast, slow = math.floor(fast), math.ceil(slow)
            first, last = max(fast, 0), min(slow, self.dim - 1)
            kept = [1 - (i - first) / max(last - first, 1e-3) for i in range(len(base))]
            gain = self.scaling.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
        shares = [min(max(share, 0), 1) for share in kept]
        return [a * (s + (1 - s) / factor) for a, s in zip(base, shares, strict=True)], gain

    def _pair_that_turns(self, turns: float, positions: int) -> float:
        return self.dim * math.log(positions / (turns * math.tau)) / (2 * math.log(self.theta))
