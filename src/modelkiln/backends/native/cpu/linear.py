"""A linear layer on the CPU. Each core takes some rows, and tokens share their unpacking."""

from typing import Any

from modelkiln.backends.native.cpu import gemm, lora
from modelkiln.backends.native.cpu.gemv import Gemv
from modelkiln.backends.native.ops.linear import Linear, Operands
from modelkiln.tir import Kernel, T


def kernel(layer: Linear) -> Any:
    with Kernel() as built:
        on = Operands(layer, gpu=False)
        lora.shrink(on)
        product = gemm.Gemm(on) if gemm.covers(layer) else Gemv(on)
        with T.parallel(product.tasks) as task:
            if layer.experts:
                with T.serial(layer.experts) as expert:
                    first, stop = on.starts[expert], on.starts[expert + 1]
                    product.emit(on.of_expert(expert, first, stop - first), task)
            else:
                product.emit(on, task)
    return built.function
