"""A library of linear kernels alone, for timing."""

from pathlib import Path

from modelkiln.backends.native import library
from modelkiln.backends.native.cpu import linear as cpu_linear
from modelkiln.backends.native.cuda import linear as cuda_linear
from modelkiln.backends.native.ops.linear import Linear
from modelkiln.kit.timing import Layer
from modelkiln.targets import Target
from modelkiln.tir import relax
from modelkiln.weights.formats import main_format


def build(layers: list[Layer], target: Target, output: Path, threads: int) -> None:
    device, builder = library.tvm_target(target), relax.BlockBuilder()
    with device:
        for layer in layers:
            form = main_format(layer.quantization)
            linear = Linear(form, layer.rows, layer.columns, "float32", None, residual=False)
            kernel = (cuda_linear if target.sm else cpu_linear).kernel(linear)
            builder.add_func(kernel.with_attr("global_symbol", layer.function), layer.function)
    with builder.function("_metadata", []):  # a virtual machine needs some function of its own
        builder.emit_func_output(relax.StringImm("{}"))
    library.export(library.lower(builder.finalize(), device), target, output, threads)
