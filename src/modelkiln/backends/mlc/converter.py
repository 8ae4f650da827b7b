"""mlc-llm's converter, for the families and quantizations that ours lacks."""

from pathlib import Path

from modelkiln import families
from modelkiln.backends import capabilities
from modelkiln.backends.base import Converter
from modelkiln.backends.mlc import commands, installation
from modelkiln.backends.toolchain import Mlc, Toolchain
from modelkiln.manifest import BuildSpec
from modelkiln.quantization import Finished, Method
from modelkiln.quantization.plain import Plain

READS = {"awq": "q4f16_autoawq", "fp8": "fp8_e4m3fn_bf16_block_scale"}
"""How a source may be quantized already, and how the quantizations that keep it so begin."""


class MlcConverter(Converter):
    @property
    def _model_type(self) -> str:
        return str(self.source.config.get("model_type"))

    def _installed(self, found: Mlc | None) -> Mlc:
        return installation.require_mlc(
            found, families.beyond_ours(self.source.config, self.quantization)
        )

    def _require_model(self, found: Mlc | None) -> None:
        installation.require_model(self._installed(found), self._model_type, self.quantization, {})

    def claims(self) -> bool:
        return True

    def reads(self, quantized_with: str) -> bool:
        return quantized_with in READS and self.quantization.startswith(READS[quantized_with])

    def offers(self, method: Method) -> bool:
        return isinstance(method, Plain)

    def require_builder(self, toolchain: Toolchain, spec: BuildSpec) -> None:
        self._require_model(toolchain.mlc_llm)
        capabilities.require_of_mlc_converter(spec, self._model_type)

    def require_here(self, output: Path) -> None:
        self._require_model(installation.find(self.settings))

    def identity(self, toolchain: Toolchain, method: Method) -> str:
        return f"mlc-llm {self._installed(toolchain.mlc_llm).identity}"

    def design_revisions(self, toolchain: Toolchain) -> dict[str, int]:
        return {}

    def design(self, overrides: dict[str, int], active_vocab_size: int) -> None:
        return None

    @property
    def weight_bytes(self) -> int:
        return self.source.weight_bytes

    def convert(self, method: Method, folder: Path, finished: Finished) -> None:
        self.require_weights(fetch=True)
        names = self.source.weight_files
        fetched = self.source.fetch(names)
        for path in commands.convert_weight(
            self.settings, fetched, names, self.quantization, folder
        ):
            finished(path)
