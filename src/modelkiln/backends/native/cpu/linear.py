"""A linear layer on the CPU. Each core takes some rows, and tokens share their unpacking."""

from typing import Any

from modelkiln.backends.native.cpu import float_gemm, gemm, lora
from modelkiln.backends.native.cpu.gemv import Gemv
from modelkiln.backends.native.ops.linear import Linear, Operands
from modelkiln.tir import Kernel, T


def _product(on: Operands) -> gemm.Gemm | float_gemm.FloatGemm | Gemv:
    if gemm.covers(on.layer):
        return gemm.Gemm(on)
    return float_gemm.FloatGemm(on) if float_gemm.covers(on.layer) else Gemv(on)


def kernel(layer: Linear) -> Any:
    with Kernel() as built:
        on = Operands(layer, gpu=False)
        lora.shrink(on)
        product = _product(on)
        with T.parallel(product.tasks) as task:
            if layer.experts:
                with T.serial(layer.experts) as expert:
                    first, stop = on.starts[expert], on.starts[expert + 1]
                    product.emit(on.of_expert(expert, first, stop - first), task)
            else:
                product.emit(on, task)
    return built.function
