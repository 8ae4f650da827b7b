"""What a backend answers: whether it can do a thing, what its key holds, and the thing itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from modelkiln import families
from modelkiln._util.gpu import Gpu
from modelkiln._util.tensors import Array
from modelkiln.backends import cubin
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.quantization import Finished, Method
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.store.records import Runtime
from modelkiln.targets import Target
from modelkiln.weights import unexpected_keys
from modelkiln.weights.design import Design
from modelkiln.weights.mapping import map_checkpoint, preview_checkpoint


class Converter(ABC):
    """Turns one source into the weights of one quantization."""

    name: ClassVar[str]
    merges: ClassVar[bool] = False
    """Whether the converter merges a source's adapter."""

    def __init__(self, source: Source, quantization: str, settings: Settings) -> None:
        self.source, self.quantization, self.settings = source, quantization, settings
        self.budget: int | None = None
        """The most bytes that the weights may have, in a format whose size is chosen."""

    @abstractmethod
    def claims(self) -> bool:
        """Whether this converter is the one for the source's family and the quantization."""

    @abstractmethod
    def reads(self, quantized_with: str) -> bool:
        """Whether the converter can start from a source that is quantized, as with gptq."""

    @property
    def quantizes_twice(self) -> bool:
        """Whether the weights are made from ones that the source has quantized already."""
        return False

    @abstractmethod
    def offers(self, method: Method) -> bool: ...

    @abstractmethod
    def require_builder(self, toolchain: Toolchain, spec: BuildSpec) -> None:
        """Refuse a conversion that would fail on this builder."""

    @abstractmethod
    def require_here(self, output: Path) -> None:
        """Refuse a conversion into `output`, outside any build, that would fail."""

    def require_weights(self, *, fetch: bool = False) -> bool:
        """Refuse a checkpoint that is not the model. False if only fetching it would show that."""
        source = self.source
        tensors = source.preview()
        if not families.covers(source.config):
            unexpected_keys.refuse_other_formats(tensors or {})
            return True  # only mlc-llm knows which tensors it will want
        transformer = families.describe(source.config)
        if tensors is not None and preview_checkpoint(transformer, tensors):
            return True
        return (fetch or source.is_local) and bool(map_checkpoint(transformer, source.tensors()))

    @abstractmethod
    def identity(self, toolchain: Toolchain, method: Method) -> str:
        """What of the toolchain decides the weights' bytes."""

    @abstractmethod
    def design_revisions(self, toolchain: Toolchain) -> dict[str, int]:
        """What of the toolchain decides `design`, where that is past its first revision."""

    @abstractmethod
    def design(self, overrides: dict[str, int], active_vocab_size: int | None) -> Design | None:
        """The model as our compiler and checks see it, or None if no family describes it."""

    @property
    @abstractmethod
    def weight_bytes(self) -> int:
        """The size of the converted weights, or a bound on that."""

    @abstractmethod
    def convert(self, method: Method, folder: Path, finished: Finished) -> None: ...


@dataclass(frozen=True)
class CompileInput:
    """What a library is compiled from."""

    design: Design | None
    chat_config: Path
    overrides: dict[str, int]


@dataclass(frozen=True)
class Trial:
    """What a library is asked, to show that it works."""

    questions: list[tuple[str, int]]
    """Each question, with the most tokens of its answer."""
    steps: list[list[int]]
    """The tokens of one sequence. A step of one token is a decode, and a longer one a prefill."""
    adapter: str | None = None
    """The adapter with which it answers. Only a library that is `in_our_engine` has any."""


class Compiler(ABC):
    """Makes libraries on one builder, and knows what runs them."""

    name: ClassVar[str]
    memory: ClassVar[int]
    """The bytes that compiling one library takes."""
    max_kl: ClassVar[float]
    """How far its libraries may diverge from their weights, beyond what float16 costs the model."""
    lean: ClassVar[bool] = False
    """Whether its libraries need only the smaller of `memory.scratch`'s two workspaces."""
    in_our_engine: ClassVar[bool] = False
    """Whether `kiln serve` runs its libraries. Others can answer only cases that are plain."""

    def __init__(self, toolchain: Toolchain, settings: Settings) -> None:
        self.toolchain, self.settings = toolchain, settings

    @abstractmethod
    def targets(self) -> list[Target]:
        """Every target that the compiler can make on this builder."""

    @abstractmethod
    def claims(self, target: Target) -> bool:
        """Whether `auto` may choose this compiler for the target."""

    @abstractmethod
    def _require_tools(self, target: Target) -> None: ...

    def require_target(self, target: Target) -> None:
        self._require_tools(target)
        if target not in (possible := self.targets()):
            near = [other for other in possible if other.cpu == target.cpu] or possible
            raise InputError(
                f"The {self.name} compiler here cannot make {target}. It can make "
                f"{', '.join(map(str, near))}. Choose one of those, the other compiler, or a "
                "builder with that CPU and CUDA."
            )

    @abstractmethod
    def require_model(
        self, config: dict[str, Any], quantization: str, overrides: dict[str, int], target: Target
    ) -> None:
        """Refuse a model that the compiler would fail at, or whose overrides it would ignore."""

    @abstractmethod
    def identity(self, target: Target) -> list[object]:
        """What of the toolchain decides a library's bytes."""

    @abstractmethod
    def _compile(self, inputs: CompileInput, target: Target, output: Path) -> None: ...

    def compile(self, inputs: CompileInput, target: Target, output: Path) -> None:
        self._compile(inputs, target, output)
        cubin.require_target(output, target)

    @abstractmethod
    def runtime(self) -> Runtime:
        """The runtime that the compiler belongs to."""

    def runtime_sources(self) -> str | None:
        """A digest of the runtime's code, if its version does not say enough."""
        return None

    def loads_on(self) -> list[Runtime]:
        """The runtimes that the compiler's libraries are known to load on."""
        return [self.runtime()]

    @abstractmethod
    def needs(self, library: Path, target: Target) -> list[str]:
        """What a runtime must offer to load the library, in the words of `libtvm.offers`."""

    @abstractmethod
    def obstacle(self, target: Target, gpu: Gpu | None, overrides: dict[str, int]) -> str | None:
        """Why the target's library cannot be run on this machine, or None if it can."""

    @abstractmethod
    def run(self, folder: Path, target: Target, trial: Trial) -> tuple[list[str], Array]:
        """The answers of the library in `folder`, and its logits after each step."""


@dataclass(frozen=True)
class Backend:
    """A converter and a compiler that are installed together."""

    converter: type[Converter]
    compiler: type[Compiler]
    describe: Callable[[Settings], dict[str, object]]
    """Gives the backend's fields of this machine's Toolchain."""


def targets_of(cpus: list[str], cuda: int | None, gpus: list[int]) -> list[Target]:
    """The targets of each CPU alone, and of each CPU with each GPU."""
    devices = [(None, None), *((cuda, sm) for sm in gpus if cuda)]
    return [Target(cpu, *device) for cpu in cpus for device in devices]
