"""The store's wire format. Keys that this release does not know are kept, for later releases."""

import hashlib
import secrets
from datetime import datetime, timezone
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from modelkiln._util.text import size, some
from modelkiln.errors import InputError
from modelkiln.store import legacy
from modelkiln.store.release_state import ReleaseState

FORMAT_VERSION = 1
PROVENANCE = "kiln-build.json"
MAX_REASON = 500
DEGRADED_KL = 0.5
DEGRADED_LOOPS = 2
"""How many more answers than the source's must loop. One can be chance, at a near tie."""
NOT_MEASURED: Literal["not measured"] = "not measured"

# No part of a path can be empty, hidden or "..", so nothing in an index leads out of a folder.
_PART = r"[A-Za-z0-9_][A-Za-z0-9._-]*"
Name = Annotated[str, Field(pattern=rf"^{_PART}$")]
Prefix = Annotated[str, Field(pattern=rf"^models/{_PART}/{_PART}/$")]
Turn = tuple[int, datetime]
"""A run's place among the others: the generation from which it planned, and when."""


def now() -> datetime:
    return datetime.now(timezone.utc)


def new_version() -> str:
    return f"{now():%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


R = TypeVar("R", bound=Record)


class File(Record):
    path: Name
    """The file's name, relative to the version's prefix."""
    size: NonNegativeInt
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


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
    answers: list[Sample] = []
    degraded: str | None = None
    """Why it answers much worse than its source, and the remedy."""
    source_revision: int = 1
    """The revision of the rules by which its weights were held to their source."""

    @property
    def measured(self) -> Quality | None:
        return self.quality if isinstance(self.quality, Quality) else None

    def degradation(self, weights: Weights, quantization: str) -> str | None:
        causes = []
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
        rank = -1 if self.measured and self.measured.library else weights.rank
        remedy = f"{remedies[rank]} {finer}" if quantization[1] != "0" else "Try q0f32"
        return f"{'; '.join(causes)}. {remedy}."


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
    conv_template: str
    limits: dict[str, int]
    compat_hash: str | None
    memory: dict[str, int] | None
    """Bytes of weights, KV cache and workspace to serve one sequence that fills the context."""
    weights: Weights
    libraries: list[Library]
    checks: Checks
    tools: dict[str, str]
    warnings: list[str] = []
    notes: list[str] = []
    """Where MLC's engine, or a library that a device compiles, departs from the model."""
    only_our_libraries: str | None = None
    """Why no device can compile its own library from these weights, if none can."""
    steps: list[Step] = []
    files: list[File]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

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

    @property
    def turn(self) -> Turn:
        return self.planned_from, self.planned_at


class Rollout(Record):
    """A version that some devices get, while the rest get the one in `models`."""

    entry: Entry
    base: Name | None
    """The version that was served when the rollout began. If that changes, the rollout is void."""
    percent: float = Field(default=0, ge=0, le=100)
    canaries: list[str] = []
    """Devices that get it whatever the share."""
    max_failures: float = Field(default=10, ge=0, le=100)
    """The percentage of its devices that may fail."""
    started_at: datetime
    stopped: str | None = None
    """Why no more devices get it. Those that run it go on doing so."""

    def reaches(self, device: str) -> bool:
        digest = hashlib.sha256(f"{self.entry.name}/{device}".encode()).digest()
        place = 100 * int.from_bytes(digest[:4], "big") / 2**32
        return place < self.percent or device in self.canaries

    @property
    def terms(self) -> str:
        """The rollout's failure limit and its canaries, in words."""
        limit = f"failure limit {self.max_failures:g}%"
        return f"{limit}; canaries: {some(self.canaries)}" if self.canaries else limit

    def __str__(self) -> str:
        parts = [f"{self.percent:g}%"] if self.percent else []
        if count := len(self.canaries):
            parts.append("1 canary" if count == 1 else f"{count} canaries")
        return " and ".join(parts)


class Recall(Record):
    """An operator's decision to take a version away from the devices that have it."""

    kind: Literal["recalled", "rolled back"]
    """`recalled` ended the version's rollout. A version that is `rolled back` was served."""
    at: datetime
    by: str = ""
    why: str = ""
    failures: str = ""
    """How many devices had failed the version by then, and why. Empty if none was known to."""

    def __str__(self) -> str:
        by = f" by {self.by}" if self.by else ""
        why = f" ({self.why})" if self.why else ""
        return f"{self.kind}{by} on {self.at:%Y-%m-%d}{why}. {self.failures}".rstrip()


class Signature(Record):
    algorithm: Literal["ed25519"] = "ed25519"
    value: str


class Author(Record):
    by: str
    why: str = ""
    write_id: str = ""
    """The `write_id` of the generation that this author wrote."""
    form: str = ""
    """A digest of the Models page's form that asked for the change, to know it if sent again."""

    @classmethod
    def of(cls, by: str, why: str, form: str = "") -> "Author":
        words = " ".join(why.encode(errors="replace").decode().split())
        if len(words) > MAX_REASON:
            raise InputError(f"A reason may have {MAX_REASON} characters. Shorten it.")
        return cls(by=by, why=words, form=form)


class Index(Record):
    """Everything that a consumer needs."""

    format_version: int
    generation: NonNegativeInt
    write_id: str = ""
    """A random id, by which a writer whose reply was lost recognises its own write."""
    published_at: datetime | None = None
    reason: str = ""
    author: Author | None = None
    lost: bool = False
    """In history/: `kiln repair` put this in the place of a generation that it could not read."""
    models: dict[Name, Entry]
    held: dict[Name, Entry] = {}
    """Versions that wait for `kiln promote`."""
    pinned: list[Name] = []
    """Names that were rolled back or held, and that runs may not change until `kiln promote`."""
    kept: list[Name] = []
    """The names in `pinned` that were held as they are, and not rolled back."""
    rejected: dict[Name, list[Name]] = {}
    """For each name, the versions that runs may not offer again."""
    rollouts: dict[Name, Rollout] = {}
    """Versions that some devices get before they are served. Only `kiln sync` follows these."""
    recalled: dict[Name, dict[Name, Recall]] = {}
    """For each name, the last versions that were recalled or rolled back. Devices leave them."""
    changed_in: dict[Name, NonNegativeInt] = {}
    """For each name, the generation that last changed what is served, held, pinned or rolling."""
    retired: list[Prefix] = []
    """Versions that `kiln gc` is deleting. They can never be published again."""
    before_signing: dict[str, str] | None = None
    """The SHA-256 of each generation in history/ that came before the first signature."""
    signature: Signature | None = None

    @property
    def written_by(self) -> Author | None:
        return legacy.author(self)

    def was_published_after(self, other: "Index") -> bool:
        ours, theirs = self.published_at, other.published_at
        return ours is not None and theirs is not None and ours > theirs

    @property
    def live_rollouts(self) -> dict[str, Rollout]:
        return {name: r for name, r in self.rollouts.items() if not legacy.is_void(self, r)}

    def state(self, name: str) -> ReleaseState:
        """Gather one name's release state from the index's keys."""
        return ReleaseState(
            name,
            served=self.models.get(name),
            held=self.held.get(name),
            rollout=self.live_rollouts.get(name),
            pinned=name in self.pinned,
            rolled_back=self.is_rolled_back(name),
            rejected=tuple(self.rejected.get(name, ())),
            recalled=self.recalled.get(name, {}),
            changed_in=self.changed_in.get(name, 0),
        )

    def set_state(self, state: ReleaseState) -> None:
        """Spread one name's release state over the index's keys. The writer sets `changed_in`."""
        name = state.name
        if state == self.state(name):
            return
        _set_or_remove(self.models, name, state.served)
        _set_or_remove(self.held, name, state.held)
        _set_or_remove(self.rollouts, name, state.rollout)
        self.pinned = _with_or_without(self.pinned, name, state.pinned)
        self.kept = _with_or_without(self.kept, name, state.pinned and not state.rolled_back)
        if state.rejected or name in self.rejected:
            self.rejected[name] = list(state.rejected)
        if state.recalled or name in self.recalled:
            self.recalled[name] = dict(state.recalled)

    def is_rolled_back(self, name: str) -> bool:
        return name in self.pinned and name not in self.kept

    def entries(self) -> list[Entry]:
        rolling = [r.entry for r in self.live_rollouts.values()]
        held = {entry.prefix: entry for entry in (*rolling, *self.held.values())}
        return [*self.models.values(), *held.values()]


def _set_or_remove(section: dict[str, R], name: str, record: R | None) -> None:
    if record:
        section[name] = record
    else:
        section.pop(name, None)


def _with_or_without(names: list[str], name: str, present: bool) -> list[str]:
    return sorted({*names, name} if present else set(names) - {name})
