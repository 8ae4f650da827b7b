"""A model's files at one commit, of which only those that are asked for are fetched."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln._util import text
from modelkiln._util.tensors import FileTensor, Tensor
from modelkiln.errors import InputError
from modelkiln.manifest.names import POOLED
from modelkiln.source import checkpoint, layout, packed

TOKENIZER_FILES = (
    "tokenizer.model",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
)
_SETTINGS_FILES = ("config.json", "generation_config.json", "quantize_config.json")
PROCESSOR_TEMPLATE = "chat_template.json"
TEMPLATE_FILES = ("special_tokens_map.json", "chat_template.jinja", PROCESSOR_TEMPLATE)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
MODULES_FILE, WORDPIECE_FILE = "modules.json", "vocab.txt"
TEKKEN_FILE = "tekken.json"
_TOKENIZERS = (
    {"tokenizer.json"},
    {"tokenizer.model"},
    {"vocab.json", "merges.txt"},
    {WORDPIECE_FILE},
)
SENTENCE_FILES = (MODULES_FILE, "sentence_bert_config.json", "config_sentence_transformers.json")
POOLING_FILE = "1_Pooling/config.json"
"""The only file in a subfolder that is used."""
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = re.compile("(pytorch_|gptq_)?model")
LICENCE = re.compile(r"(licen[sc]e|notice|use_policy)([._-][\w-]+)?(\.(md|txt))?", re.I | re.A)

Pins = Mapping[str, Any]
"""For each source's label, what opens it again exactly as it was planned."""


class Source(ABC):
    label: str
    files: frozenset[str]
    """The names of its top-level files, and POOLING_FILE if it has that."""
    is_local = False
    """Whether its files are on this machine, so that fetching costs nothing."""
    is_shared = False
    """Whether its files are someone else's, which the user cannot change."""

    @property
    @abstractmethod
    def commit(self) -> str:
        """The Hub's commit, or a digest of the files' content."""

    @property
    def pins(self) -> Pins:
        return {}

    @abstractmethod
    def fetch(self, names: Iterable[str]) -> Path:
        """Download these files if need be, and return the folder that holds them."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    def header(self, name: str) -> dict[str, FileTensor] | None:
        """A weight file's tensors, or None if only downloading the file would tell."""
        return checkpoint.read_file(self.fetch([name]) / name)

    def require_access(self) -> None:  # noqa: B027
        """Refuse a source whose files are listed, but may not be read."""

    def make_room(self) -> None:  # noqa: B027
        """Check that the weights have space to be fetched into."""

    def require_unchanged(self) -> None:  # noqa: B027
        """Refuse a source whose files may have changed since `commit` was taken."""

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Refuse a source that changes during the block, in place of any error that it led to."""
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise
        self.require_unchanged()

    @property
    def licence_files(self) -> list[str]:
        return sorted(filter(LICENCE.fullmatch, self.files))

    @property
    def small_files(self) -> list[str]:
        wanted = (*_SETTINGS_FILES, *TOKENIZER_FILES, *TEMPLATE_FILES, *layout.INDEXES)
        found = [name for name in (*wanted, *PROCESSOR_FILES) if name in self.files]
        tekken = [TEKKEN_FILE] if self.uses_tekken else []
        return [*found, *tekken, *self.sentence_files, *self.licence_files]

    @property
    def has_tokenizer(self) -> bool:
        return self.has_hf_tokenizer or self.uses_tekken

    @property
    def has_hf_tokenizer(self) -> bool:
        """Whether it has a tokenizer in one of Hugging Face's formats."""
        return any(needed <= self.files for needed in _TOKENIZERS)

    @property
    def uses_tekken(self) -> bool:
        """Whether it is a model whose only tokenizer is Mistral's."""
        return TEKKEN_FILE in self.files and not (self.has_hf_tokenizer or self.is_adapter)

    @property
    def sentence_files(self) -> list[str]:
        """The files that only an embedder or a reranker has."""
        vocabulary = [] if "tokenizer.json" in self.files else [WORDPIECE_FILE]
        return [name for name in (*SENTENCE_FILES, POOLING_FILE, *vocabulary) if name in self.files]

    @property
    def used_files(self) -> list[str]:
        adapter = [name for name in ADAPTER_FILES if name in self.files]
        return [*self.small_files, *adapter, *([] if self.is_adapter else self.weight_files)]

    @property
    def committed_files(self) -> list[str]:
        """The files that a digest of the content covers.

        Stored weights are keyed on digests without the processor's files, so the build's key
        covers those.
        """
        return [
            name for name in self.used_files if name not in (PROCESSOR_TEMPLATE, *PROCESSOR_FILES)
        ]

    @property
    def has_adapter(self) -> bool:
        return not self.files.isdisjoint(ADAPTER_FILES)

    @property
    def is_adapter(self) -> bool:
        """Whether it is an adapter alone, with no model's weights beside it."""
        weights = (name for name in self.files if name.endswith((".safetensors", ".bin")))
        return self.has_adapter and not any(map(_WEIGHTS.match, weights))

    @cached_property
    def card(self) -> dict[str, Any]:
        """The metadata of its model card, README.md."""
        from huggingface_hub import RepoCard
        from yaml import YAMLError

        if "README.md" not in self.files:
            return {}
        # The card decides nothing: a stray byte in its prose loses no licence, and stops no build.
        data = (self.fetch(["README.md"]) / "README.md").read_bytes()
        content = text.decode(data, errors="replace")
        with suppress(ValueError, YAMLError):
            if content.lstrip().startswith("---"):
                return vars(RepoCard(content).data)
        return {}

    def _from_card(self, key: str) -> str | None:
        found = self.card.get(key)
        words = found if isinstance(found, list) else [found]
        return ", ".join(word for word in words if isinstance(word, str))[:500] or None

    @property
    def license(self) -> str | None:
        return self._from_card("license")

    @property
    def base_model(self) -> str | None:
        """The model that it was fine-tuned from."""
        return self._from_card("base_model")

    def read_text(self, name: str) -> str:
        return text.read_text(self.fetch([name]) / name)

    def read_json(self, name: str) -> dict[str, Any]:
        """A JSON file, or nothing if the model has none of that name."""
        return text.read_json(self.fetch([name]) / name) if name in self.files else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        if "config.json" not in self.files:
            if "params.json" in self.files:
                layout.refuse_consolidated(self)
            raise InputError(f"{self.label} has no config.json. Give a Hugging Face model.")
        config = self.read_json("config.json")
        if "quantization_config" not in config and "quantize_config.json" in self.files:
            config["quantization_config"] = self.read_json("quantize_config.json")
        if any(kind == "Pooling" for kind, _ in self.modules):
            config[POOLED] = True
        return config

    @cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each of sentence-transformers' modules, in their order."""
        if MODULES_FILE not in self.files:
            return []
        try:
            listed = json.loads(self.read_text(MODULES_FILE))
            return [(each["type"].rpartition(".")[2], str(each["path"])) for each in listed]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{MODULES_FILE} of {self.label} is malformed. Fetch it again."
            ) from None

    @cached_property
    def weight_files(self) -> list[str]:
        return layout.weight_files(self)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(map(self.size, self.weight_files))

    def headers(self) -> dict[str, FileTensor] | None:
        """The tensors as they are stored, or None if only downloading them would tell."""
        headers = {name: self.header(name) for name in self.weight_files}
        known = {name: header for name, header in headers.items() if header is not None}
        return checkpoint.joined(known) if known == headers else None

    def preview(self) -> dict[str, Tensor] | None:
        """The tensors' shapes and dtypes, without their values."""
        stored = self.headers()
        return None if stored is None else packed.unpacked(stored, self.config)

    def tensors(self) -> dict[str, Tensor]:
        self.make_room()
        folder = self.fetch(self.weight_files)
        files = {name: checkpoint.read_file(folder / name) for name in self.weight_files}
        return packed.unpacked(checkpoint.joined(files), self.config)


def _stamp(path: Path) -> tuple[int, ...]:
    """What shows that a file changed, even if it was changed back: no program can set ctime."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class FolderSource(Source):
    is_local = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.label = str(folder)
        try:
            paths = {path.name: path for path in folder.iterdir()} | {
                POOLING_FILE: folder / POOLING_FILE
            }
            self._stamps = {name: _stamp(path) for name, path in paths.items() if path.is_file()}
        except OSError as error:
            raise InputError(
                f"Cannot read the model folder {folder}: {error.strerror}. Check the path, or "
                "write HF://org/name for a model on the Hub."
            ) from None
        self.files = frozenset(self._stamps)

    def require_unchanged(self) -> None:
        now = FolderSource(self.folder)
        names = sorted({*self.used_files, *now.small_files, *ADAPTER_FILES})
        if changed := [name for name in names if now._stamps.get(name) != self._stamps.get(name)]:
            raise InputError(
                f"{self.label} changed while it was being read ({text.some(changed)}). Let what "
                "writes there finish, and start a new run."
            )

    @cached_property
    def commit(self) -> str:
        hashes = {name: text.file_sha256(self.folder / name) for name in self.committed_files}
        return "content-" + text.digest(hashes)

    def fetch(self, names: Iterable[str]) -> Path:
        return self.folder

    def size(self, name: str) -> int:
        return (self.folder / name).stat().st_size
