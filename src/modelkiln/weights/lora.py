"""The modules of a decoder that an adapter may change, in the order in which libraries count."""

from dataclasses import dataclass

from modelkiln.families import Param, Transformer
from modelkiln.source.tensor_names import HEAD, bare


@dataclass(frozen=True)
class Module:
    """One of the source's linear layers. A parameter stacks up to three, each with its own LoRA."""

    name: str
    """The bare name of its weight in the source."""
    param: Param
    first_row: int
    rows: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.param.shape[1]


def lora_modules(transformer: Transformer) -> list[Module]:
    """Those of a dense decoder's layers, and last its output layer, which may be tied."""
    modules, params = [], transformer.params()
    for param in params:
        if param.layer is not None and len(param.shape) == 2:
            first = 0
            for name, rows in param.sources.items():
                modules.append(Module(bare(name), param, first, rows))
                first += rows
    role = "head" if "head" in transformer.parts else "embed"
    head = next(param for param in params if param.role == role)
    return [*modules, Module(HEAD, head, 0, transformer.vocab_size)]
