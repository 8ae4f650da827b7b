"""Our compiler. Importing this package does not import TVM; its `library` module does."""

from dataclasses import dataclass
from pathlib import Path

from modelkiln.errors import InputError
from modelkiln.families import Decoder, Limits
from modelkiln.targets import Target
from modelkiln.weights.formats import stored_tensors

REVISION = 1
"""Part of every library key. Raise it when the same model would give another library."""


@dataclass(frozen=True)
class Design:
    """Everything about a model that its libraries depend on."""

    decoder: Decoder
    quantization: str
    limits: Limits
    active_vocab_size: int

    def __post_init__(self) -> None:
        stored_tensors(self.decoder, self.quantization)
        for name in ("hidden", "intermediate", "head_dim"):
            if (value := getattr(self.decoder, name)) % 8:
                raise InputError(
                    f"The tvm compiler needs sizes that are multiples of 8, and this model's "
                    f"{name} is {value}. Use the mlc compiler."
                )


def compile_library(design: Design, target: Target, output: Path) -> None:
    from modelkiln.backends.native import library

    library.build(design, target, output)
