"""The arguments of a recurrent layer's kernel. `cpu/` and `cuda/` give it a body.

A sequence's state has a ring with the inputs of its last tokens, each at its position modulo the
rows. So a convolution needs nothing undone when tokens are taken back.

The delta rule's matrices cannot be undone, so they lag: they have taken only the tokens before
`settled`. A step replays those from there on out of the ring, stores the matrices as they are at
`settles`, and goes on with a copy. At position 0, a state's memory may hold anything.
"""

from dataclasses import dataclass

from modelkiln.families.layer import GatedDelta, Recurrent
from modelkiln.runtime.engine.layer_cache import Span
from modelkiln.tir import Buffer, argument, size

CHUNK = 16
"""The tokens that the delta rule's chunked form takes at once. A verified draft has fewer, so it
goes a token at a time, as it would be decoded."""
KEY_EPSILON = 1e-6
"""That of the norms of the delta rule's queries and keys, which config.json does not set."""


@dataclass(frozen=True)
class Mixing:
    mixer: Recurrent
    dtype: str
    epsilon: float
    bias: bool


class Operands:
    """Declares the inputs, the weights, where each sequence's tokens and state are, and the output.

    `offset` is the byte at which this layer's part of a state begins.
    """

    def __init__(self, kind: Mixing) -> None:
        mixer, dtype = kind.mixer, kind.dtype
        self.kind, self.tokens, self.sequences = kind, size("tokens"), size("sequences")

        def of_tokens(name: str, columns: int) -> Buffer:
            return argument(name, (self.tokens, columns), dtype)

        if isinstance(mixer, GatedDelta):
            columns = {"qkv": mixer.channels, "decay": mixer.heads, "beta": mixer.heads}
            self.inputs = [of_tokens(*pair) for pair in columns.items()]
            self.gate = of_tokens("gate", mixer.width)
            self.taps = argument("taps", (mixer.channels, 1, mixer.taps), dtype)
            self.rates, self.shifts = (argument(n, (mixer.heads,), "float32") for n in "rs")
            self.gains = argument("gains", (mixer.value_dim,), dtype)
        else:
            self.inputs = [of_tokens("bcx", mixer.inputs)]
            self.taps = argument("taps", (mixer.width, 1, mixer.taps), dtype)
        self.bias = argument("bias", (mixer.width,), dtype) if kind.bias else None
        self.spans = argument("spans", (self.sequences, len(Span._fields)), "int64")
        self.offset = argument("offset", (1,), "int64")
        self.out = of_tokens("out", mixer.width)
