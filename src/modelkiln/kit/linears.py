"""A library of linear kernels alone, for timing."""

from functools import partial
from pathlib import Path

from modelkiln.backends.native import library
from modelkiln.backends.native.cpu import linear as cpu_linear
from modelkiln.backends.native.cuda import linear as cuda_linear
from modelkiln.backends.native.ops.linear import Linear
from modelkiln.kit.timing import Layer
from modelkiln.targets import Target
from modelkiln.weights.formats import main_format


def build(layers: list[Layer], target: Target, output: Path, threads: int) -> None:
    kernel, makers = (cuda_linear if target.sm else cpu_linear).kernel, {}
    for layer in layers:
        form = main_format(layer.quantization)
        linear = Linear(form, layer.rows, layer.columns, "float32", None, residual=False)
        makers[layer.function] = partial(kernel, linear)
    library.build_kernels(makers, target, output, threads)
