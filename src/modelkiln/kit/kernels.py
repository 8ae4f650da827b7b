"""A library of kernels alone, for timing."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

from modelkiln.backends.native import library
from modelkiln.backends.native.cpu import attention as cpu_attention
from modelkiln.backends.native.cpu import linear as cpu_linear
from modelkiln.backends.native.cuda import attention as cuda_attention
from modelkiln.backends.native.cuda import linear as cuda_linear
from modelkiln.backends.native.cuda import sampling
from modelkiln.backends.native.ops.attention import Kind
from modelkiln.backends.native.ops.linear import Linear
from modelkiln.families.layer import Attention
from modelkiln.kit.attention import Heads
from modelkiln.kit.timing import Kernels
from modelkiln.runtime.engine.draws import SAMPLER
from modelkiln.targets import Target
from modelkiln.weights.formats import FORMATS


def attention_kernel(heads: Heads, kind: Kind, *, gpu: bool) -> Any:
    shape = Attention(
        heads=heads.heads,
        kv_heads=heads.kv_heads,
        head_dim=heads.width,
        rope=None,
        window=heads.window,
        cap=heads.cap,
    )
    return (cuda_attention if gpu else cpu_attention).kernel(shape, heads.dtype, kind)


def build(kernels: Kernels, target: Target, output: Path, threads: int) -> None:
    makers: dict[str, Callable[[], Any]] = {}
    for layer in kernels.linears:
        form = FORMATS[layer.quantization]
        linear = Linear(form, layer.rows, layer.columns, "float32", None, residual=False)
        makers[layer.function] = partial((cuda_linear if target.sm else cpu_linear).kernel, linear)
    for heads in kernels.attentions:
        for kind in get_args(Kind):
            makers[heads.function(kind)] = partial(
                attention_kernel, heads, kind, gpu=bool(target.sm)
            )
    if target.sm:
        makers[SAMPLER] = partial(sampling.kernel, kernels.vocab_size)
    library.build_kernels(makers, target, output, threads)
