"""An attention kernel's arguments, as TVM's paged KV cache gives them.

The modules in `cpu/` and `cuda/` give it a body. Queries and keys are already rotated. No query
sees a key after its own position, even where the cache holds one, as it does while a draft is
verified.

One set of kernels serves every layer, and all that the cache tells them of a layer is the scale of
its scores. So a layer with a sliding window gives its scale negated. In a step that is one
image, whose tokens see each other both ways, the scale is multiplied by IMAGE.
"""

from typing import Literal

from modelkiln.families.layer import Attention
from modelkiln.runtime.engine.cache_sizes import PAGE
from modelkiln.tir import Buffer, Expr, T, argument, size

NO_SCORE = -1e30
"""What stands for minus infinity. TVM has -50,000, and Pythia's real scores go below -200,000."""
IMAGE = 2.0**40
Kind = Literal["fresh", "prefill", "decode", "pooled", "packed"]
"""The new tokens attend to each other, or to the cache. In `decode`, each sequence has one.
`pooled` is `prefill` on one of the engine's own pools, which already has the new tokens' keys.
`packed` is an encoder's, which has no cache."""


def _own_scale(attention: Attention) -> Expr:
    """The scale of a kernel that serves only one kind of layer."""
    return T.float32(attention.score_scale(0) * (-1 if attention.window else 1))


class Operands:
    """Declares the arguments. An entry of the batch is some queries that share their keys."""

    query_starts: Buffer
    values: Buffer
    page_starts: Buffer
    table: Buffer
    last_lengths: Buffer

    def __init__(self, attention: Attention, dtype: str, kind: Kind) -> None:
        self.attention, self.dtype, self.kind = attention, dtype, kind
        heads, kv_heads, width = attention.heads, attention.kv_heads, attention.head_dim
        self.entries = size("entries")
        self.tokens = self.entries if kind == "decode" else size("tokens")

        def numbers(name: str, count: Expr) -> Expr:
            return argument(name, (count,), "int32", sliced=True)

        self.queries = argument("queries", (self.tokens, heads, width), dtype)
        self.query_starts = None if kind == "decode" else numbers("query_starts", self.entries + 1)
        if kind == "fresh":
            shape = (self.tokens, kv_heads, width)
            self.keys, self.values = (argument(name, shape, dtype) for name in ("keys", "values"))
            numbers("key_starts", self.entries + 1)
            self.page_starts = self.table = self.last_lengths = None
            self.positions = numbers("positions", self.tokens)
            self.offsets = numbers("offsets", self.entries)
        else:
            # A page has its keys, and then their values.
            self.keys = argument("pages", (size("pages"), 2, kv_heads, PAGE, width), dtype)
            self.values = None
            self.page_starts = numbers("page_starts", self.entries + 1)
            self.table = numbers("table", size("used"))
            self.last_lengths = numbers("last_lengths", self.entries)
            self.offsets = numbers("offsets", self.entries)
            self.positions = numbers("positions", self.tokens)
        self.out = argument("out", (self.tokens, heads, width), dtype)
        self.log_weights = argument("log_weights", (self.tokens, heads), "float32")
        if kind == "pooled":
            self.scale = _own_scale(attention)
            return
        for name in ("rotates",) if kind == "decode" else ("causal", "rotates"):
            T.arg(name, T.int32())
        *_, self.scale = (T.arg(name, T.float32()) for name in ("stretch", "theta", "scale"))


class PackedOperands(Operands):
    """The arguments of an encoder's attention: sequences end to end, and where each begins.

    The keys and values lie beside the queries, as their linear layer made them.
    """

    def __init__(self, attention: Attention, dtype: str) -> None:
        self.attention, self.dtype, self.kind = attention, dtype, "packed"
        self.tokens, bounds = size("tokens"), size("bounds")
        self.pitch = attention.query_width + 2 * attention.key_width
        self.queries = self.keys = self.values = argument("qkv", (self.tokens, self.pitch), dtype)
        self.query_starts, self.entries = argument("starts", (bounds,), "int32"), bounds - 1
        self.out = argument("out", (self.tokens, attention.query_width), dtype)
        self.page_starts = self.table = self.last_lengths = self.log_weights = None
        self.offsets = self.positions = None
        self.scale = _own_scale(attention)
