"""`sample_tokens`, with which our engine samples on a GPU. `sampling.cuh` has its body."""

from typing import Any

from modelkiln.backends.native.cuda import source
from modelkiln.backends.native.cuda.source import grid, pointer
from modelkiln.runtime.engine.draws import DRAW_WORDS
from modelkiln.tir import Kernel, T, argument, size


def kernel(active_vocab_size: int) -> Any:
    """The kernel from a step's logits, some draws and their data, to tokens and probabilities."""
    count, vocab = size("count"), size("vocab")
    with Kernel() as built:
        logits = argument("logits", (size("rows"), vocab), "float32")
        draws = argument("draws", (count, DRAW_WORDS), "int32")
        data = argument("data", (size("words"),), "int32")
        drawn = argument("drawn", (count, 2), "int32")
        scores = T.alloc_buffer((count * active_vocab_size,), "float32")
        pointers = map(pointer, (logits, draws, data, scores, drawn))
        with grid([count], warps=32):
            sizes = (vocab.astype("int32"), T.int32(active_vocab_size))
            source.call("sampling", "sample", {}, *pointers, *sizes)
    return built.function
