"""A PEFT LoRA that stays apart from its base model, as a pair of matrices for each linear layer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from modelkiln._util import text
from modelkiln._util.tensors import FLOATS, Tensor, same_values
from modelkiln.errors import InputError
from modelkiln.manifest.names import HUB_PREFIX
from modelkiln.source import lora
from modelkiln.source.adapted import AdaptedSource
from modelkiln.source.base import FolderSource, Source
from modelkiln.source.tensor_names import HEAD, bare, by_bare_name
from modelkiln.targets import MAX_RANK

_IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OF_A_COPY = re.compile(r"^meta-|(-unsloth)?-bnb-[48]bit$")
"""What the names of a model's copies for training add to its own."""


def cannot_keep_apart(cause: str) -> InputError:
    return InputError(
        f"{cause}, so it cannot be kept apart from the base. To merge it, give it a task of its "
        'own, as "adapter".'
    )


@dataclass(frozen=True)
class Factors:
    """A linear layer gains scale * b @ a."""

    a: Tensor
    b: Tensor
    scale: float


class UnmergedAdapter:
    def __init__(self, base: Source, adapter: Source) -> None:
        self.base, self.source = base, adapter
        self.merged = AdaptedSource(base, adapter)
        """The model that the two are together, which the checks compare with."""

    def factors(
        self, shapes: Mapping[str, tuple[int, int]], vocab_size: int, *, values: bool
    ) -> dict[str, Factors]:
        """The pairs by bare name, for a base whose linear layers have these `shapes`.

        Without `values`, only their shapes can be read, and no large file need be fetched.
        """
        config = self.merged.lora_config
        if config.use_dora:
            raise cannot_keep_apart("it is a DoRA")
        tensors = self.merged.fetch_adapter() if values else self.merged.adapter_shapes
        if (rows := self.merged.config.get("vocab_size", vocab_size)) != vocab_size:
            raise cannot_keep_apart(f"it has {rows} tokens, and the base {vocab_size}")
        if config.modules_to_save:
            raise cannot_keep_apart(f"it has modules_to_save ({text.some(config.modules_to_save)})")
        modules: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if part := lora.PART.fullmatch(name):
                modules.setdefault(part[1], {})[part[2]] = tensor
            elif name not in self._tables:
                raise cannot_keep_apart(f"it replaces {bare(name)}")
        if not modules:
            raise InputError("it has no LoRA matrices. Save it again, with PEFT's save_pretrained.")
        return {bare(f"{m}.weight"): self._pair(m, parts, shapes) for m, parts in modules.items()}

    def _pair(
        self, module: str, parts: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, int]]
    ) -> Factors:
        name = bare(f"{module}.weight")
        if name not in shapes:
            raise cannot_keep_apart(f"it changes {bare(module)}, which is no linear layer there")
        config, (rows, columns) = self.merged.lora_config, shapes[name]
        rank, scale = config.rank_and_scale(module.removeprefix("base_model.model."))
        found = {letter: tensor.shape for letter, tensor in parts.items()}
        expected = {"A": (rank, columns), "B": (rows, rank)}
        if found != expected or any(tensor.dtype not in FLOATS for tensor in parts.values()):
            raise cannot_keep_apart(
                f"it was trained on another base: its tensors for {bare(module)} are {found}, and "
                f"its config and this model call for floats of {expected}"
            )
        if rank > MAX_RANK:
            raise cannot_keep_apart(f"its rank is {rank}, and libraries take up to {MAX_RANK}")
        return Factors(parts["A"], parts["B"], scale)

    @cached_property
    def _tables(self) -> list[str]:
        """The whole embedding and output layer, which PEFT may save though it left them alone."""
        names = self.merged.adapter_shapes
        return [n for n in names if lora.embedding_name([n]) or lora.replaced_name(n) == HEAD]

    def require_tables_unchanged(self) -> None:
        """Refuse saved tables that are not the base's. If there are any, this fetches the base."""
        if not self._tables:
            return
        base, own = self.base.tensors(), self.merged.fetch_adapter()
        saved_as = by_bare_name(base)
        tied = saved_as[lora.embedding_name(saved_as) or HEAD]
        for name in self._tables:
            if not same_values(own[name], base[saved_as.get(lora.replaced_name(name), tied)]):
                raise cannot_keep_apart(f"it replaces {lora.replaced_name(name)}")

    def doubt_about_base(self) -> str | None:
        """Refuse an adapter that names another base. Returns a warning if that cannot be told."""
        named = (self.merged.lora_config.base_model_name_or_path or "").rstrip("/")
        if cached := _IN_HUB_CACHE.search(named):
            named = "/".join(cached.groups())
        folder = Path(self.source.label, named)
        if named and self.source.is_local and self.base.is_local and _has_weights(folder):
            differs = not _same_weights(FolderSource(folder), self.base)
        elif not named or _short(named) == _short(self.base.label):
            return None
        elif self.base.label.startswith(HUB_PREFIX) and _HUB_NAME.fullmatch(named):
            differs = True
        else:
            return f"it names {named[:200]!r} as its base. Check that this is {self.base.label}."
        if differs:
            raise cannot_keep_apart(
                f"it was trained on another base, {named[:200]!r} (if that is this model, correct "
                "base_model_name_or_path in its adapter_config.json)"
            )
        return None


def _short(name: str) -> str:
    return _OF_A_COPY.sub("", name.rpartition("/")[2].casefold())


def _has_weights(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("*model*.safetensors"))


def _same_weights(one: Source, other: Source) -> bool:
    """Whether two checkpoints agree in the first rows of each matrix."""
    ours, theirs = (
        {bare(name): t for name, t in source.tensors().items() if len(t.shape) == 2}
        for source in (one, other)
    )
    return all(same_values(ours[name], theirs[name], 1) for name in ours.keys() & theirs.keys())
