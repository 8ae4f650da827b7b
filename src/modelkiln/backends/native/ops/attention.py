"""An attention kernel's arguments, as TVM's paged KV cache gives them, and what each query sees.

The modules in `cpu/` and `cuda/` give it a body. Queries and keys are already rotated.

One set of kernels serves every layer, and all that the cache tells them of a layer is the scale of
its scores. So a layer with a sliding window gives its scale negated.
"""

import math
from typing import Literal

from modelkiln.families.layer import Attention
from modelkiln.tir import Expr, T, argument, flat, lanes, size, tirx, wide

PAGE = 16
NO_SCORE = -1e30
"""What stands for minus infinity. TVM has -50,000, and Pythia's real scores go below -200,000."""
Kind = Literal["fresh", "prefill", "decode"]
"""The new tokens attend to each other, or to the cache. In `decode`, each sequence has one."""


class Operands:
    """Declares the arguments. An entry of the batch is some queries that share their keys."""

    def __init__(self, attention: Attention, dtype: str, kind: Kind) -> None:
        self.attention, self.dtype, self.kind = attention, dtype, kind
        heads, kv_heads, width = attention.heads, attention.kv_heads, attention.head_dim
        self.entries = size("entries")
        self.tokens = self.entries if kind == "decode" else size("tokens")

        def numbers(name: str, count: Expr) -> Expr:
            return argument(name, (count,), "int32", sliced=True)

        self.queries = argument("queries", (self.tokens, heads, width), dtype)
        if kind != "decode":
            self._query_starts = numbers("query_starts", self.entries + 1)
        if kind == "fresh":
            stored = [argument(name, (self.tokens, kv_heads, width), dtype) for name in "kv"]
            numbers("key_starts", self.entries + 1)
            numbers("positions", self.tokens)
            numbers("offsets", self.entries)
        else:
            stored = [argument("pages", (size("pages"), 2, kv_heads, PAGE, width), dtype)] * 2
            self.used_pages = size("used")
            self._page_starts = numbers("page_starts", self.entries + 1)
            self._table = numbers("table", self.used_pages)
            self._last_lengths = numbers("last_lengths", self.entries)
            self._offsets = numbers("offsets", self.entries)
            self._positions = numbers("positions", self.tokens)
        self.out = argument("out", (self.tokens, heads, width), dtype)
        self.log_weights = argument("log_weights", (self.tokens, heads), "float32")
        for name in ("rotates",) if kind == "decode" else ("causal", "rotates"):
            T.arg(name, T.int32())
        *_, self._scale = (T.arg(name, T.float32()) for name in ("stretch", "theta", "scale"))
        self._rows = [flat(buffer, math.prod(buffer.shape)) for buffer in stored]

    def first_query(self, entry: Expr) -> Expr:
        return entry.astype("int32") if self.kind == "decode" else self._query_starts[entry]

    def seen(self, entry: Expr, token: Expr) -> tuple[Expr, Expr]:
        """The first of the entry's keys that a query sees, and one past the last."""
        if self.kind == "fresh":
            own = token.astype("int32") - self.first_query(entry)
            stop = own + 1
        else:
            own = self._positions[token] - self._offsets[entry]
            pages = self._page_starts[entry + 1] - self._page_starts[entry]
            stop = tirx.Select(pages > 0, (pages - 1) * PAGE + self._last_lengths[entry], 0)
        stop, window = T.Bind(stop), self.attention.window
        if window is None:
            return T.int32(0), stop
        first = T.min(T.max(own + 1 - window, 0), stop)
        return T.Bind(tirx.Select(self._scale < 0, first, 0)), stop

    def place(self, entry: Expr, key: Expr, head: Expr) -> Expr:
        """The row that holds one of an entry's keys, for a query head."""
        kv_heads = self.attention.kv_heads
        shared = head // (self.attention.heads // kv_heads)
        if self.kind == "fresh":
            return (self.first_query(entry) + key) * kv_heads + shared
        page = self._table[self._page_starts[entry] + key // PAGE]
        return (page * 2 * kv_heads + shared) * PAGE + key % PAGE

    def load(self, which: int, place: Expr, column: Expr, count: int = 1) -> Expr:
        """Neighbouring values of a key (0), or of its value (1)."""
        later = 0 if self.kind == "fresh" else which * self.attention.kv_heads * PAGE
        start = (wide(place) + later) * self.attention.head_dim + column
        return self._rows[which][lanes(start, count) if count > 1 else start]

    def score(self, product: Expr) -> Expr:
        """The base 2 logarithm of a key's weight, from its product with the query."""
        scaled, cap = product * tirx.abs(self._scale), self.attention.cap
        if cap:
            scaled = cap - 2 * cap / (tirx.exp(scaled * (2 / cap)) + 1)
        return scaled * math.log2(math.e)
