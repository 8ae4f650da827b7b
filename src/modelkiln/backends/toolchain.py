"""What the machine that builds can make. It is asked, never guessed from where the plan runs."""

from importlib import metadata
from typing import Literal

from pydantic import BaseModel, ValidationError, computed_field

from modelkiln import __version__
from modelkiln._util import text
from modelkiln._util.linker import find_linker, no_linker
from modelkiln.backends import native as tvm
from modelkiln.backends.mlc import commands as mlc
from modelkiln.backends.native import nvrtc
from modelkiln.errors import InputError
from modelkiln.quantization import plain as convert
from modelkiln.settings import Settings
from modelkiln.store.records import Runtime
from modelkiln.targets import CPUS, Compiler, Target, default_targets, host_cpu

_BUILD_EXTRA = "Install modelkiln's `build` extra where builds run"


class Toolchain(BaseModel):
    modelkiln: str
    cpu: str
    converter_revision: int
    compiler_revision: int
    tvm: str | None
    nvrtc: str | None
    gpus: list[int]
    linkers: list[str]
    quality: bool
    mlc_llm: mlc.Mlc | None
    default_compiler: Literal["auto", "tvm", "mlc"]
    default_targets: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fingerprint(self) -> str:
        return text.digest(self.model_dump(exclude={"fingerprint", "targets"}))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def targets(self) -> dict[str, list[str]]:
        """What each compiler can make."""

        def listing(cpus: list[str], cuda: int | None, gpus: list[int]) -> list[str]:
            devices = [(None, None), *((cuda, sm) for sm in gpus if cuda)]
            return [str(Target(cpu, *device)) for cpu in cpus for device in devices]

        cuda = int("".join(self.nvrtc.split(".")[:2])) if self.nvrtc else None
        return {
            "tvm": listing(self.linkers, cuda, self.gpus) if self.tvm else [],
            "mlc": listing([self.cpu], self.mlc_llm.cuda, self.mlc_llm.gpus)
            if self.mlc_llm
            else [],
        }

    @classmethod
    def load(cls, content: str | bytes | None, origin: str) -> "Toolchain":
        try:
            return cls.model_validate_json(content or "")
        except ValidationError:
            raise InputError(
                f"{origin} is not the output of `kiln toolchain --json`. Check that it comes from "
                "the same release of modelkiln."
            ) from None

    def need_mlc(self, why: str) -> mlc.Mlc:
        if self.mlc_llm is None:
            raise InputError(f"{why} needs mlc-llm, which the builder lacks. {mlc.HOW_TO_GET}.")
        return self.mlc_llm

    def need_tvm(self) -> None:
        if self.tvm is None:
            raise InputError(f"The builder has no apache-tvm. {_BUILD_EXTRA}.")
        if self.cpu not in self.linkers:
            raise InputError(f"Nothing can be built: {no_linker(self.cpu, self.cpu)}.")

    def compiler_for(self, target: Target, asked: Compiler | Literal["auto"] | None) -> Compiler:
        """The compiler that the settings choose. There is no falling back to the other."""
        chosen = asked if asked and asked != "auto" else self.default_compiler
        if chosen == "auto":
            chosen = "mlc" if target.cuda and self.mlc_llm else "tvm"
        if chosen == "mlc":
            self.need_mlc(f"The mlc compiler, for {target},")
        else:
            self.need_tvm()
            if target.cpu not in self.linkers:
                raise InputError(f"Cannot make {target}: {no_linker(target.cpu, self.cpu)}.")
            if target.cuda and not self.nvrtc:
                raise InputError(
                    f"Cannot make {target} without NVIDIA's compiler wheels. {_BUILD_EXTRA}."
                )
        if str(target) not in (possible := self.targets[chosen]):
            near = [name for name in possible if name.startswith(target.cpu)] or possible
            raise InputError(
                f"The {chosen} compiler here cannot make {target}. It can make {', '.join(near)}. "
                "Choose one of those, the other compiler, or a builder with that CPU and CUDA."
            )
        return chosen

    def identity(self, compiler: Compiler, target: Target) -> list[object]:
        """What of the toolchain decides a library's bytes."""
        if compiler == "mlc":
            return [compiler, self.need_mlc("This").identity]
        return [compiler, self.compiler_revision, self.tvm, self.nvrtc if target.cuda else None]

    def runtime(self, compiler: Compiler) -> Runtime:
        if compiler == "mlc":
            return Runtime(package="mlc-llm", version=self.need_mlc("This").version)
        return Runtime(package="apache-tvm", version=str(self.tvm))

    @property
    def versions(self) -> dict[str, str]:
        tools = {
            "modelkiln": self.modelkiln,
            "apache-tvm": self.tvm,
            "nvrtc": self.nvrtc,
            "mlc-llm": self.mlc_llm.identity if self.mlc_llm else None,
        }
        return {name: version for name, version in tools.items() if version}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def local_toolchain(settings: Settings) -> Toolchain:
    cpu = host_cpu()
    found = mlc.describe(settings) if settings.mlc_python else None
    targets = default_targets(cpu)
    if found and found.cuda and settings.compiler != "tvm":
        targets = [str(Target(cpu, found.cuda, sm)) for sm in (80, 90) if sm in found.gpus]
    return Toolchain(
        modelkiln=__version__,
        cpu=cpu,
        converter_revision=convert.REVISION,
        compiler_revision=tvm.REVISION,
        tvm=_version("apache-tvm"),
        nvrtc=nvrtc.version(),
        gpus=nvrtc.supported_gpus() if nvrtc.version() else [],
        linkers=[name for name in CPUS if find_linker(name)],
        quality=bool(_version("torch") and _version("transformers")),
        mlc_llm=found,
        default_compiler=settings.compiler,
        default_targets=settings.targets or targets,
    )
