"""What a build asks of transformers. Each call imports it as it runs, in a process of its own."""

from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from modelkiln._util.tensors import Array, Tensor
from modelkiln.reference import texts
from modelkiln.reference.pretrained import Pretrained
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import Settings
from modelkiln.weights.design import Design
from modelkiln.weights.kernels import Kernels

if TYPE_CHECKING:
    import torch

    from modelkiln.reference.layerwise import Loaded, Network
    from modelkiln.reference.original import Original

EVALUATION_TOKENS = 2048


@dataclass(frozen=True)
class Result:
    figures: dict[str, float] | None
    answers: list[str]
    """The source's answers. Without its weights there are none, and no figures."""
    tokens: list[int]
    exact: Array
    rounded: Array
    """The stored weights' logits at each end of the trial, as float32 and float16 give them."""


@dataclass(frozen=True)
class Evaluation:
    """A call that checks a built folder against its source, and measures its quality."""

    saved: Pretrained
    design: Design
    folder: Path
    content: str
    settings: Settings
    chat_template: ChatTemplate | None
    """The template that the plan chose, if the folder is to follow the model's own."""
    ends: list[int]
    """The numbers of tokens after which a library will be asked for its logits."""
    asked: list[tuple[list[int], int]]
    """Prompts for the source, each with the most tokens of its answer."""
    reading: dict[str, Tensor] | None = None
    """Our own reading of the source. It stands in for one that transformers cannot load, and is
    held to transformers' in place of calibrated weights, which have another basis."""

    def __call__(self) -> Result:
        from modelkiln.reference import agreement, compare, greedy, layerwise, tokenization

        design, context = self.design, self.design.limits.context
        device = layerwise.start_torch(self.settings.thread_count)
        dialogue = Dialogue(self.folder)
        tokenizer = tokenization.matching_tokenizer(self.saved, dialogue, self.content)
        if self.chat_template:
            tokenization.require_prompts(self.saved, tokenizer, dialogue, self.chat_template)
        pieces, trial = sample_tokens(tokenizer, self.content, context, self.ends[-1])

        network = new_network(self.saved, design, device, context)
        agreement.require_settings(network, context)
        reader = layerwise.stored_reader(read_shards(self.folder), design.quantization)
        stored = layerwise.Loaded(network, reader)
        source = self.source(network)
        figures, answers = None, []
        if source:
            figures = self.figures(stored, source, pieces)
            said = greedy.answers(source, design, self.asked, dialogue.stop_ids, device)
            answers = [dialogue.detokenizer().decode(answer) for answer in said]
        return Result(figures, answers, trial, *compare.trial_logits(stored, trial, self.ends))

    def source(self, beside: "Network") -> "Loaded | Original | None":
        return load_source(self.saved, self.design, self.reading, self.settings, beside.device)

    def figures(
        self, stored: "Loaded", source: "Loaded | Original", pieces: list[list[int]]
    ) -> dict[str, float]:
        from modelkiln.reference import agreement, compare, original

        if not isinstance(source, original.Original):
            return compare.measure(stored, source, pieces)
        if self.reading:
            as_read = _as_read(stored.network, self.reading, self.settings)
            agreement.WeightCheck(as_read, source, None).require_all()
            return compare.measure(stored, source, pieces)
        tensors = agreement.WeightCheck(stored, source, self.design.quantization)
        tensors.require_outer()
        with tensors.requiring_layers():
            return compare.measure(stored, source, pieces)


def sample_tokens(
    tokenizer: Any, content: str, context: int, length: int
) -> tuple[list[list[int]], list[int]]:
    """A text as the sequences on which quality is measured, and as a trial of some length."""
    from modelkiln.reference.tokenization import start_tokens

    tokens, prefix = tokenizer(content, add_special_tokens=False).input_ids, start_tokens(tokenizer)
    pieces = texts.sequences(tokens, prefix, min(texts.SEQUENCE, context), EVALUATION_TOKENS)
    return pieces, prefix + list(islice(cycle(tokens), length - len(prefix)))


def new_network(
    saved: Pretrained, design: Design, device: "torch.device", context: int | None = None
) -> "Network":
    from modelkiln.reference import layerwise, original

    config = original.read_config(saved).to_dict()
    return layerwise.Network(config, design.transformer, device, context)


def _as_read(network: "Network", reading: dict[str, Tensor], settings: Settings) -> "Loaded":
    from modelkiln.reference import layerwise

    reader = layerwise.source_reader(network.transformer, reading, Kernels(settings.cache))
    return layerwise.Loaded(network, reader)


def load_source(
    saved: Pretrained,
    design: Design,
    reading: dict[str, Tensor] | None,
    settings: Settings,
    device: "torch.device",
) -> "Loaded | Original | None":
    """The source as transformers loads it, or else with our own `reading`, if there is one."""
    from modelkiln.reference.original import Original

    if saved.dtype:
        return Original(saved, design.transformer.vocab_size, device)
    return _as_read(new_network(saved, design, device), reading, settings) if reading else None


def save_logits(saved: Pretrained, sequences: dict[Path, list[int]], threads: int) -> str | None:
    """Save the source's logits for each sequence to its file, or return why transformers cannot."""
    import torch

    from modelkiln.reference import layerwise, original

    device = layerwise.start_torch(threads)
    try:
        source = original.Original(saved, None, device)
        logits = (source.own_logits(torch.tensor([t], device=device)) for t in sequences.values())
        for path, rows in zip(sequences, logits, strict=True):
            np.save(path, rows[0].cpu().numpy())
    except (MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers raises every kind
        cause = error.__cause__ or error
        return f"transformers cannot run its source ({type(cause).__name__}: {str(cause)[:200]})"
    return None
