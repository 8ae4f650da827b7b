"""What the machine that builds can make. It is asked, never guessed from where the plan runs."""

from typing import Literal

from pydantic import BaseModel, ValidationError, computed_field

from modelkiln import __version__
from modelkiln._util import text
from modelkiln._util.gpu import Gpu
from modelkiln.errors import InputError
from modelkiln.targets import Target


def require_this_release(version: str, origin: str) -> None:
    """Refuse a builder of another release. No other code allows for a difference."""
    if version != __version__:
        raise InputError(
            f"{origin} is from modelkiln {version}, and the planner is {__version__}. They must be "
            "of one release: build the images again, and start a new run."
        )


class Mlc(BaseModel):
    """What an installation of mlc-llm can do, in its own words."""

    version: str
    wheels: str
    cuda: int | None
    gpus: list[int]
    abilities: list[str]
    models: dict[str, int]
    """For each model type, a bit for each of `abilities` that it has."""
    quantizations: dict[str, int]
    """For each quantization, the number of the ability that it needs."""
    templates: str
    sources: str | None = None
    """A digest of its code, since one version has named many commits."""
    options: str | None = None
    """The `--opt` that it compiles with. None is its own O2."""
    lacks: list[str] = []
    """The functions of q4f16_ft that its runtime was built without."""

    @property
    def identity(self) -> str:
        return f"{self.version} {self.wheels}".strip()


class Toolchain(BaseModel):
    modelkiln: str
    cpu: str
    converter_revision: int
    compiler_revision: int
    revisions: dict[str, int] = {}
    """The revision of each family, each method and `source` that is past its first."""
    tvm: str | None
    nvrtc: str | None
    gpus: list[int]
    """The GPUs that `nvrtc`, of CUDA 12, compiles for."""
    nvrtc_13: str | None = None
    gpus_13: list[int] = []
    linkers: list[str]
    quality: bool
    mlc_llm: Mlc | None
    default_compiler: Literal["auto", "tvm", "mlc"]
    default_targets: list[str]
    gpu: Gpu | None = None
    """The GPU in sight. The pod that reports a toolchain has none, though its builds may."""
    other_tools: dict[str, str] = {}
    """The version of each tool that a backend from outside this package brings."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fingerprint(self) -> str:
        """A digest of what is installed, by which a build knows the builder it was planned for."""
        return text.digest(self.model_dump(exclude={"fingerprint", "gpu"}))

    @property
    def source_revision(self) -> int:
        return self.revisions.get("source", 1)

    def nvrtc_for(self, target: Target) -> str | None:
        """The version of NVIDIA's compiler for a target's CUDA."""
        if target.cuda is None:
            return None
        return self.nvrtc_13 if target.cuda >= 130 else self.nvrtc

    def revisions_of(self, *names: str) -> dict[str, int]:
        return {name: self.revisions[name] for name in names if name in self.revisions}

    @classmethod
    def load(cls, content: str, origin: str) -> "Toolchain":
        """Read the output of `kiln toolchain --json`. `origin` names it in errors."""
        try:
            toolchain = cls.model_validate_json(content)
        except ValidationError:
            raise InputError(
                f"{origin} is not the output of `kiln toolchain --json`. Check that it comes from "
                "the same release of modelkiln."
            ) from None
        require_this_release(toolchain.modelkiln, origin)
        return toolchain

    @property
    def versions(self) -> dict[str, str]:
        tools = {
            "modelkiln": self.modelkiln,
            "apache-tvm": self.tvm,
            "nvrtc": self.nvrtc,
            "nvrtc-13": self.nvrtc_13,
            "mlc-llm": self.mlc_llm.identity if self.mlc_llm else None,
            **self.other_tools,
        }
        return {name: version for name, version in tools.items() if version}
