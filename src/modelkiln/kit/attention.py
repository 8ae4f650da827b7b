"""Random arguments for the attention kernels, as TVM's KV cache would give them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln.runtime.engine.cache_sizes import PAGE

SCALE = 0.3


@dataclass(frozen=True)
class Heads:
    name: str
    heads: int
    kv_heads: int
    width: int
    dtype: str = "float16"
    window: int | None = None
    cap: float | None = None

    def function(self, kind: str) -> str:
        return f"attention_{kind}_{self.name}"

    def arguments(self, kind: str, entries: Sequence[tuple[int, int]]) -> list[Any]:
        """The arguments for entries of some queries and keys. The queries are the keys' last.

        Pages are scattered, and their unused rows are NaN. The last two arrays are the results.
        """
        random, (counts, lengths) = np.random.default_rng(0), np.array(entries).T

        def normal(*shape: int) -> Any:
            return random.standard_normal((*shape, self.width), np.float32).astype(self.dtype)

        def starts(sizes: Any) -> Any:
            return np.cumsum([0, *sizes], dtype="int32")

        queries, offsets = normal(counts.sum(), self.heads), np.zeros(len(entries), "int32")
        positions = np.concatenate([np.arange(n - count, n, dtype="int32") for count, n in entries])
        if kind == "fresh":
            stored = [normal(counts.sum(), self.kv_heads) for _ in range(2)]
            inputs = [queries, starts(counts), *stored, starts(counts), positions, offsets]
        else:
            page_starts, last = starts(-(-lengths // PAGE)), (lengths - 1) % PAGE + 1
            table = random.permutation(page_starts[-1]).astype("int32")
            pages = normal(len(table), 2, self.kv_heads, PAGE)
            for stop, used in zip(page_starts[1:][lengths > 0], last[lengths > 0], strict=True):
                pages[table[stop - 1], :, :, used:] = np.nan
            inputs = [queries] if kind == "decode" else [queries, starts(counts)]
            inputs += [pages, page_starts, table, last.astype("int32"), offsets, positions]
        results = [np.zeros_like(queries), np.zeros(queries.shape[:2], "float32")]
        unused = [0, 1.0, 1.0] if kind == "decode" else [0, 0, 1.0, 1.0]
        return [*inputs, *results, *unused, -SCALE if self.window else SCALE]
