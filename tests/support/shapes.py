"""The models that the compiler is tested on: the GPU kit's, and two more on the CPU."""

from dataclasses import replace

from modelkiln.kit.checks import ACTIVE
from modelkiln.kit.models import LIMITS, MODELS, WITH_ADAPTERS, design_of, write_source
from modelkiln.targets import Target
from support import CPU
from support.libraries import shared_library
from support.models import case, converted

_OF_TEXT = {
    name: model
    for name, model in MODELS.items()
    if not (design_of(name).pooling or design_of(name).tower)
}
SHAPES = _OF_TEXT | {
    "gpt_neox-q4f16_ft": (
        case("gpt_neox")["config"] | {"use_parallel_residual": False},
        "q4f16_ft",
    ),
    "llama3-q4f16_1": (case("llama3")["config"], "q4f16_1"),
}


def prepare(folder, shape):
    """Write the source, its weights and cpu.so. Returns the design."""
    config, quantization = SHAPES[shape]
    source = write_source(folder / "source", config)
    bits = design_of(shape).bits if shape in MODELS else None
    design = converted(source, quantization, folder, ACTIVE, bits, **LIMITS)
    design = replace(design, lora=shape in WITH_ADAPTERS)
    shared_library(design, Target.parse(CPU), folder / "cpu.so")
    return design
