"""The wire format of a version."""

import hashlib
import secrets
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt

from modelkiln._util.text import file_sha256, size
from modelkiln.store import legacy
from modelkiln.store.case_records import CaseCounts
from modelkiln.store.pooling_records import Drift, Parity
from modelkiln.store.wire import Name, Prefix, Record
from modelkiln.targets import ADAPTER, DRAFT, task_in_words

PROVENANCE = "kiln-build.json"
DEGRADED_KL = 0.5
DEGRADED_LOOPS = 2
"""How many more answers than the source's must loop. One can be chance, at a near tie."""
NOT_MEASURED: Literal["not measured"] = "not measured"

Turn = tuple[int, datetime]
"""A run's place among the others: the generation from which it planned, and when."""


def now() -> datetime:
    return datetime.now(timezone.utc)


def new_version() -> str:
    return f"{now():%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"


def tools_in_words(tool_calls: str | None) -> str:
    """A version's `tool_calls`, for people."""
    words = {"single": "one call in an answer", "parallel": "several calls in an answer"}
    return words.get(tool_calls, tool_calls) if tool_calls else "none"


class File(Record):
    path: Name
    """The file's name, relative to the version's prefix."""
    size: NonNegativeInt
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")

    @classmethod
    def of(cls, path: Path) -> "File":
        return cls(path=path.name, size=path.stat().st_size, sha256=file_sha256(path))


class Origin(Record):
    model: str
    commit: str
    """The Hub's commit, or a digest of the files' content."""
    license: str | None
    model_type: str
    base_model: str | None = None
    """What the adapter was merged into, or what the model's card names."""
    base_commit: str | None = None
    adapter: str | None = None
    adapter_commit: str | None = None
    base_license: str | None = None
    """The licence on the card of what the adapter was merged into."""
    adapter_license: str | None = None


class Runtime(Record):
    package: str
    version: str

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


class Library(Record):
    target: str
    path: Name
    key: str
    compiler: str
    runtime: Runtime
    """The runtime that compiled the library."""
    runtime_sources: str | None = None
    """A digest of that runtime's code, where its version can name several builds."""
    loads_on: list[Runtime] = []
    """Every runtime that it is known to load on. Empty where that is only `runtime`."""
    needs: list[str] = []
    """What an installed runtime must offer, whatever it calls its version."""
    not_run: str | None = None
    """Why the builder could not run it. null if it ran."""
    builder: str | None = None
    """The named builder that compiled it. null is the default builder."""

    @property
    def paths(self) -> tuple[str, str]:
        """The library's file, and the one that a draft model has for its target."""
        return self.path, DRAFT + self.path


class Weights(Record):
    key: str
    converter: str
    commit: str
    calibrated: bool = False
    effort: str | None = None
    """The calibration's effort: `light` or `full`."""
    plain_because: str | None = None
    """Why weights that could be calibrated are not."""
    quantized_twice: bool = False
    calibration_sha256: str | None = None
    """The SHA-256 of the text that they were calibrated on."""
    basis: File | None = None
    """Calibration's change of basis, which adapters are put through. It lies beside the version's
    files, and devices do not fetch it."""
    budget: int | None = None
    """The bytes within which q4f16_mix chose its widths."""
    bits: dict[str, int] | None = None
    """Those widths, by layer and role as in `3.qkv`, or by role alone. Any other matrix has 4."""

    @property
    def outer_bits(self) -> dict[str, int]:
        """The widths of the matrices outside the layers, by role."""
        return {place: width for place, width in (self.bits or {}).items() if "." not in place}

    @property
    def bits_by_layer(self) -> dict[str, list[int]]:
        """For each role, its width in every layer, or 0 where that layer chose none for it."""
        bits = self.bits or {}
        places = [place.split(".") for place in bits if "." in place]
        layers = range(max((int(layer) + 1 for layer, _ in places), default=0))
        return {role: [bits.get(f"{n}.{role}", 0) for n in layers] for _, role in places}

    @property
    def rank(self) -> int:
        return self.calibrated + (self.effort == "full")

    @property
    def kind(self) -> str:
        return "calibrated" if self.calibrated else "plain"

    def __str__(self) -> str:
        if self.calibrated and self.effort:
            return f"calibrated with {self.effort} effort"
        return f"plain, because {self.plain_because}" if self.plain_because else self.kind


class Draft(Record):
    """A version's draft model. Its weights and libraries are the files that begin with `draft-`."""

    source: Origin
    quantization: str
    weights: Weights
    prefix: Prefix
    """The draft model's own build, from which those files were copied."""


class Run(Record):
    target: str
    device: str
    prompt: str
    answer: str
    logit_error: float | None = None
    """Relative RMS difference from the logits of the weights that were scored."""
    kl: float | None = None
    """Mean KL divergence from those logits, in nats."""
    positions: int | None = None
    """How many positions both figures cover."""


class Sample(Record):
    """A greedy answer, beside the source's to the same tokens."""

    prompt: str
    max_tokens: int
    key: str
    """A digest of the prompt's tokens and the limit."""
    answer: str
    loops: bool
    """Whether it goes round in circles, or only gives the prompt back."""
    source_answer: str | None = None
    source_loops: bool | None = None


class Measuring(Record):
    """How a text was scored."""

    revision: int = 1
    """The scoring's revision. In 1, sequences began as the template does, and from 2 as the
    source's tokenizer does."""
    sequence: int | None = None
    """The number of tokens in each sequence."""
    long_rotary: bool = False
    """Whether the context is one for which the model has other rotary frequencies."""


class Quality(Record):
    text: str
    text_sha256: str
    tokens: int
    perplexity: float
    source_perplexity: float
    kl: float
    """Mean KL divergence from the source model, in nats a token."""
    top1: float
    """The share of positions at which the top token is the source model's."""
    source_read_by: str = "modelkiln"
    """Whose loader gave the source's weights: `transformers`, or ours, as for GPTQ."""
    method: Measuring = Measuring()
    library: str | None = None
    """The target whose library was scored, for weights that only mlc-llm reads."""

    def is_like(self, other: "Quality") -> bool:
        """Whether two measurements used the same text and method, and so can be compared."""
        return (self.text_sha256, self.method) == (other.text_sha256, other.method)

    def __str__(self) -> str:
        scored_by = f", by its {self.library} library" if self.library else ""
        return (
            f"KL {self.kl:.3f}, perplexity {self.perplexity:.1f} (source "
            f"{self.source_perplexity:.1f}), "
            f"same top token {self.top1:.0%}, over {self.tokens:,} tokens of {self.text}{scored_by}"
        )


class Checks(Record):
    runs: list[Run] = []
    quality: Quality | Literal["not measured"] = NOT_MEASURED
    parity: Parity | None = None
    """What an embedder or a reranker has in place of `quality`."""
    image_kl: float | None = None
    """The mean KL divergence from the source in an answer about a photograph, by a library."""
    answers: list[Sample] = []
    degraded: str | None = None
    """Why it answers much worse than its source, and the remedy."""
    source_revision: int = 1
    """The revision of the rules by which its weights were held to their source."""

    @property
    def measured(self) -> Quality | None:
        return self.quality if isinstance(self.quality, Quality) else None

    @property
    def figures(self) -> Quality | Parity | None:
        return self.measured or self.parity

    @property
    def headline(self) -> str | None:
        """The chief figure, for a table."""
        if self.parity:
            return self.parity.headline
        return f"{self.measured.kl:.3f}" if self.measured else None

    def degradation(self, weights: Weights, quantization: str) -> str | None:
        causes = list(self.parity.shortfalls) if self.parity else []
        if self.image_kl and self.image_kl > DEGRADED_KL:
            causes.append(f"its KL after an image is {self.image_kl:.2f}, above {DEGRADED_KL}")
        if self.measured and self.measured.kl > DEGRADED_KL:
            causes.append(f"its KL from the source is {self.measured.kl:.2f}, above {DEGRADED_KL}")
        pairs = [(a.loops, a.source_loops) for a in self.answers if a.source_loops is not None]
        ours, theirs = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
        if ours - theirs >= DEGRADED_LOOPS:
            causes.append(f"{ours} of its {len(pairs)} answers loop, and {theirs} of the source's")
        if not causes:
            return None
        remedies = [
            'Build it with "calibrate": true, or in',
            "Build it with KILN_CALIBRATION=full, or in",
            "Build it in",
        ]
        finer = "q4f16_1" if quantization in ("q4f16_ft", "q3f16_1") else "q0f16"
        rank = -1 if self.parity or (self.measured and self.measured.library) else weights.rank
        remedy = f"{remedies[rank]} {finer}" if quantization[1] != "0" else "Try q0f32"
        if weights.budget:
            remedy = "Give it a larger max_size, or build it in q0f16"
        return f"{'; '.join(causes)}. {remedy}."


class Adapter(Record):
    """A LoRA that requests choose by name. Its files begin with `adapter-` and that name."""

    key: str
    source: str
    commit: str
    license: str | None
    rank: int
    """The highest rank of its matrices."""
    memory: int
    """The bytes that it is served in."""
    quality: Quality | None = None
    """That of the stored weights with it, against the source with it in PEFT."""
    runs: list[Run] = []
    warnings: list[str] = []
    """Those of the version's warnings that are about it."""
    files: list[Name]


class Step(Record):
    name: str
    seconds: float
    bytes: int = 0
    peak_memory: int = 0

    def __str__(self) -> str:
        amount = f", {size(self.bytes)}" if self.bytes else ""
        return f"{self.name}: {self.seconds:.1f} s{amount}, peak memory {size(self.peak_memory)}"


class Version(Record):
    """One finished build: an MLC folder that never changes."""

    name: Name
    version: Name
    prefix: Prefix
    key: str
    built_at: datetime
    model_id: str
    source: Origin
    quantization: str
    task: str = "chat"
    """`chat`, `embedding` or `rerank`."""
    vision: bool = False
    """Whether it takes images."""
    conv_template: str
    tool_calls: str | None = None
    """`single` or `parallel` if `kiln serve` can call tools with it, by the calls in an answer."""
    limits: dict[str, int]
    compat_hash: str | None
    memory: dict[str, int] | None
    """Bytes of weights, KV cache and workspace to serve one sequence that fills the context.
    A draft model's bytes are under `draft`, those of all adapters under `adapters`, and an image
    tower's under `vision`."""
    weights: Weights
    draft: Draft | None = None
    adapters: dict[Name, Adapter] = {}
    libraries: list[Library]
    checks: Checks
    tools: dict[str, str]
    warnings: list[str] = []
    notes: list[str] = []
    """Where MLC's engine, or a library that a device compiles, departs from the model."""
    only_our_libraries: str | None = None
    """Why no device can compile its own library from these weights, if none can."""
    steps: list[Step] = []
    manifest_commit: str | None = None
    """The git commit of the manifest that it was built from. `-dirty` marks an edited file."""
    settings: dict[str, Any] | None = None
    """What its task set of the prompt, the sampling and the overrides. The index has null."""
    files: list[File]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def kind(self) -> str:
        """What sort of model it is, for people."""
        return task_in_words(self.task) + (" that takes images" if self.vision else "")

    @property
    def base_files(self) -> list[File]:
        """The files that are neither an adapter's nor the version's own record."""
        return [f for f in self.files if not f.path.startswith(ADAPTER) and f.path != PROVENANCE]

    def has_file(self, path: str, content: bytes) -> bool:
        """Whether it lists a file of that name with that very content."""
        sha256 = hashlib.sha256(content).hexdigest()
        return any((file.path, file.sha256) == (path, sha256) for file in self.files)

    def files_of(self, adapter: str) -> list[File]:
        names = self.adapters[adapter].files if adapter in self.adapters else []
        return [file for file in self.files if file.path in names]

    def bytes_to_fetch(self, old: "Version") -> int:
        """What a device with `old` and one library fetches at most, to have this version."""
        lacking = {file.path: file.size for file in self.files if file not in old.files}
        libraries = [sum(lacking.pop(path, 0) for path in each.paths) for each in self.libraries]
        return sum(lacking.values()) + max(libraries, default=0)

    @property
    def degraded(self) -> str | None:
        """Why the version answers much worse than its source, if it does."""
        return legacy.degraded(self)


class Entry(Version):
    manifest: str
    """The manifest that owns this name."""
    planned_from: int
    """The generation from which its run planned."""
    planned_at: datetime
    cases: CaseCounts | None = None
    """What the version made of its task's cases, when a run last offered it."""
    drift: Drift | None = None
    """An embedder's, from the version that was served when a run last offered it."""

    @property
    def turn(self) -> Turn:
        return self.planned_from, self.planned_at
