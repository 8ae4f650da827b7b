"""Our converter: a family describes the model, and a quantization method writes its weights."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from modelkiln import families
from modelkiln._util.machine import require_disk
from modelkiln.backends.base import Converter
from modelkiln.backends.native import refusals
from modelkiln.backends.toolchain import Toolchain
from modelkiln.families import Transformer
from modelkiln.manifest import BuildSpec
from modelkiln.quantization import Finished, Method
from modelkiln.source import packed
from modelkiln.weights.design import Design, own_design
from modelkiln.weights.formats import stored_tensors


class NativeConverter(Converter):
    name = "modelkiln"
    merges = True

    @cached_property
    def _transformer(self) -> Transformer:
        return families.describe(self.source.config)

    def claims(self) -> bool:
        return refusals.covers(self.source.config, self.quantization)

    def reads(self, quantized_with: str) -> bool:
        if form := packed.FORMATS.get(quantized_with):
            form.read_settings(self.source.config)  # refuses, by name, a kind that it cannot unpack
        return form is not None

    @property
    def quantizes_twice(self) -> bool:
        return packed.has_quantized_weights(self.source.config)

    def offers(self, method: Method) -> bool:
        return self.quantization in method.quantizations

    def require_builder(self, toolchain: Toolchain, spec: BuildSpec) -> None:
        refusals.require_installed(toolchain)

    def require_here(self, output: Path) -> None:
        require_disk(output, self.weight_bytes, "Free some, or choose another output.")

    def identity(self, toolchain: Toolchain, method: Method) -> str:
        later = self.design_revisions(toolchain) | toolchain.revisions_of(method.name)
        revisions = {self.name: toolchain.converter_revision} | later
        return ", ".join(f"{name} {revision}" for name, revision in revisions.items())

    def design_revisions(self, toolchain: Toolchain) -> dict[str, int]:
        return toolchain.revisions_of(self.source.config["model_type"])

    def design(self, overrides: dict[str, int], active_vocab_size: int | None) -> Design:
        design = own_design(self.source.config, self.quantization, overrides, active_vocab_size)
        return replace(design, budget=self.budget) if self.budget else design

    @property
    def weight_bytes(self) -> int:
        stored = stored_tensors(self._transformer, self.quantization)
        return self.budget or sum(tensor.file_bytes for tensor in stored)

    def convert(self, method: Method, folder: Path, finished: Finished) -> None:
        method.write(self.source, self.quantization, folder, self.settings, finished)
