"""A base model with an adapter, seen as the one model that merging them gives."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln._util import text
from modelkiln._util.machine import folder_for
from modelkiln._util.tensors import FileTensor, Tensor
from modelkiln.errors import InputError
from modelkiln.source import checkpoint, lora
from modelkiln.source.base import (
    ADAPTER_FILES,
    PROCESSOR_TEMPLATE,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    Pins,
    Source,
)

_TIED_BY_DEFAULT = "gpt2 gemma2 gemma3 gemma3_text gemma4 gemma4_text lfm2 lfm3 smollm3".split()


def read_adapter(adapter: Source) -> lora.LoraConfig:
    config, *weights = ADAPTER_FILES
    if config not in adapter.files or adapter.files.isdisjoint(weights):
        raise InputError(
            f"{adapter.label} is no PEFT adapter, with {config} and {weights[0]}. Check it."
        )
    return lora.LoraConfig.read(adapter.read_json(config), adapter.label)


class AdaptedSource(Source):
    def __init__(self, base: Source, adapter: Source) -> None:
        self.base, self.adapter, self.lora_config = base, adapter, read_adapter(adapter)
        self.label = f"{base.label} with {adapter.label}"
        self.is_local = base.is_local and adapter.is_local
        self.adapter_file = next(name for name in ADAPTER_FILES[1:] if name in adapter.files)
        # Training may have added tokens or a chat template, and saves them beside the adapter.
        words = {*TOKENIZER_FILES, *TEMPLATE_FILES}
        dropped = words if adapter.has_hf_tokenizer else set()
        if "tokenizer_config.json" in adapter.files:
            dropped = dropped | {"chat_template.jinja", PROCESSOR_TEMPLATE}
        self._owners = {name: (base, name) for name in base.files - dropped - {*ADAPTER_FILES}}
        self._owners |= {
            n: (adapter, n) for n in adapter.files & {*words, "generation_config.json"}
        }
        self._owners |= {f"ADAPTER-{name}": (adapter, name) for name in adapter.licence_files}
        self.files = frozenset(self._owners)
        self._folder = folder_for(self)

    @cached_property
    def commit(self) -> str:
        return "merged-" + text.digest([self.base.commit, self.adapter.commit])

    @property
    def pins(self) -> Pins:
        return {**self.base.pins, **self.adapter.pins}

    @property
    def license(self) -> str | None:
        return self.adapter.license or self.base.license

    @property
    def base_model(self) -> str:
        return self.base.label

    @property
    def licence_files(self) -> list[str]:
        return self.base.licence_files + [f"ADAPTER-{name}" for name in self.adapter.licence_files]

    def fetch(self, names: Iterable[str]) -> Path:
        wanted = {name: self._owners[name] for name in names}
        for source in (self.base, self.adapter):
            own = {name: there for name, (owner, there) in wanted.items() if owner is source}
            folder = source.fetch(own.values())
            for name, there in own.items():
                (self._folder / name).parent.mkdir(exist_ok=True)
                with suppress(FileExistsError):
                    (self._folder / name).symlink_to(folder / there)
        return self._folder

    def size(self, name: str) -> int:
        owner, there = self._owners[name]
        return owner.size(there)

    def require_access(self) -> None:
        self.base.require_access()

    def make_room(self) -> None:
        self.base.make_room()

    def require_unchanged(self) -> None:
        self.base.require_unchanged()
        self.adapter.require_unchanged()

    @cached_property
    def weight_files(self) -> list[str]:
        return self.base.weight_files

    def fetch_adapter(self) -> dict[str, FileTensor]:
        return checkpoint.read_file(self.adapter.fetch([self.adapter_file]) / self.adapter_file)

    @cached_property
    def adapter_shapes(self) -> dict[str, FileTensor]:
        return self.adapter.header(self.adapter_file) or self.fetch_adapter()

    @property
    def _base_is_tied(self) -> bool:
        config = (self.base.config.get("text_config") or {}) | self.base.config
        said = (config[key] for key in ("tie_embedding", "tie_word_embeddings") if key in config)
        return bool(next(said, config.get("model_type") in _TIED_BY_DEFAULT))

    @cached_property
    def config(self) -> dict[str, Any]:
        config = dict(self.base.config)
        if self._base_is_tied and self.lora_config.unties(self.adapter_shapes):
            config["tie_word_embeddings"] = False
            config.pop("tie_embedding", None)  # LFM2's name for it
        for name, tensor in self.adapter_shapes.items():
            if lora.embedding_name([name]) and tensor.shape:
                config["vocab_size"] = tensor.shape[0]
        return config

    def _merged(self, base: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        conv1d = self.config.get("model_type") == "gpt2"
        return lora.merged(base, own, self.lora_config, tied=self._base_is_tied, conv1d=conv1d)

    def preview(self) -> dict[str, Tensor] | None:
        base = self.base.preview()
        return None if base is None else self._merged(base, self.adapter_shapes)

    def tensors(self) -> dict[str, Tensor]:
        return self._merged(self.base.tensors(), self.fetch_adapter())
