"""mlc-llm's converter, for the families and quantizations that ours lacks."""

from pathlib import Path

from modelkiln import families
from modelkiln.backends.base import Converter
from modelkiln.backends.mlc import commands, installation, refusals
from modelkiln.backends.native.refusals import covers
from modelkiln.backends.toolchain import Mlc, Toolchain
from modelkiln.manifest import BuildSpec
from modelkiln.quantization import Finished, Method
from modelkiln.quantization.plain import Plain
from modelkiln.source import packed

READS = {"awq": "q4f16_autoawq", "fp8": "fp8_e4m3fn_bf16_block_scale"}
"""How a source may be quantized already, and how the quantizations that keep it so begin."""


class MlcConverter(Converter):
    name = "mlc-llm"

    @property
    def _model_type(self) -> str:
        return str(self.source.config.get("model_type"))

    def _installed(self, found: Mlc | None) -> Mlc:
        if found is None:
            families.require_known(self.source.config)
        return refusals.require_installed(
            found, families.beyond_ours(self.source.config, self.quantization)
        )

    def _require_model(self, found: Mlc | None) -> None:
        refusals.require_supported(self._installed(found), self._model_type, self.quantization, {})

    def claims(self) -> bool:
        return not covers(self.source.config, self.quantization)

    def reads(self, quantized_with: str) -> bool:
        return quantized_with in READS and self.quantization.startswith(READS[quantized_with])

    def offers(self, method: Method) -> bool:
        return method.name == Plain.name

    def require_builder(self, toolchain: Toolchain, spec: BuildSpec) -> None:
        self._require_model(toolchain.mlc_llm)
        refusals.require_convertible(spec, self._model_type)

    def require_here(self, output: Path) -> None:
        self._require_model(installation.find(self.settings))

    def require_weights(self, *, fetch: bool = False) -> bool:
        if not packed.method(self.source.config):
            return super().require_weights(fetch=fetch)
        self.source.headers()  # refuses damaged files; mlc-llm keeps the packing, and judges it
        return True

    def identity(self, toolchain: Toolchain, method: Method) -> str:
        return f"{self.name} {self._installed(toolchain.mlc_llm).identity}"

    def design_revisions(self, toolchain: Toolchain) -> dict[str, int]:
        return {}

    def design(self, overrides: dict[str, int], active_vocab_size: int | None) -> None:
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
