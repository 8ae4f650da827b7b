"""All that a build asks of transformers, in the one process that imports it."""

from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln._util.tensors import Array, Tensor
from modelkiln.reference import texts
from modelkiln.reference.view import View
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import Settings
from modelkiln.source.prompts.derive import Conversation
from modelkiln.weights.design import Design
from modelkiln.weights.kernels import Kernels

if TYPE_CHECKING:
    from modelkiln.reference.layerwise import Loaded

EVALUATION_TOKENS = 2048


@dataclass(frozen=True)
class Verdict:
    figures: dict[str, float] | None
    tokens: list[int]
    exact: Array
    rounded: Array
    """The stored weights' logits at each end of the trial, as float32 and float16 give them."""


@dataclass(frozen=True)
class Hearing:
    view: View
    design: Design
    folder: Path
    content: str
    settings: Settings
    conversations: list[Conversation]
    ends: list[int]
    """The numbers of tokens after which a library will be asked for its logits."""
    nearest: bool = True
    """Whether the weights were rounded one by one."""
    unpacked: dict[str, Tensor] | None = None
    """Our own reading of the source, for one that transformers cannot load."""

    def __call__(self) -> Verdict:
        from modelkiln.reference import agreement, compare, layerwise, original, wording

        design, context = self.design, self.design.limits.context
        device = layerwise.start_torch(self.settings.thread_count)
        dialogue = Dialogue(self.folder)
        tokenizer = wording.matching_tokenizer(self.view, dialogue, self.content)
        wording.require_prompts(tokenizer, dialogue, self.conversations)
        tokens = tokenizer(self.content, add_special_tokens=False).input_ids
        prefix = [n for n in tokenizer("").input_ids[:1] if n == tokenizer.bos_token_id]

        config = original.read_config(self.view).to_dict()
        network = layerwise.Network(config, design.decoder, device, context)
        agreement.require_settings(network, context)
        reader = layerwise.stored_reader(read_shards(self.folder), design.quantization)
        stored = layerwise.Loaded(network, reader)
        pieces = texts.sequences(tokens, prefix, min(texts.SEQUENCE, context), EVALUATION_TOKENS)
        figures = self.figures(stored, pieces)
        trial = prefix + list(islice(cycle(tokens), self.ends[-1] - len(prefix)))
        return Verdict(figures, trial, *compare.trial_logits(stored, trial, self.ends))

    def figures(self, stored: "Loaded", pieces: list[list[int]]) -> dict[str, float] | None:
        from modelkiln.reference import agreement, compare, layerwise, original

        decoder, device = self.design.decoder, stored.network.device
        if self.unpacked:
            config = original.read_config(self.view).to_dict()
            reader = layerwise.source_reader(decoder, self.unpacked, Kernels(self.settings.cache))
            ours = layerwise.Loaded(layerwise.Network(config, decoder, device), reader)
            return compare.measure(stored, ours, pieces)
        if self.view.dtype is None:
            return None
        source = original.Original(self.view, decoder.vocab_size, device)
        tensors = agreement.Tensors(stored, source, self.design.quantization, nearest=self.nearest)
        tensors.require_outer()
        with tensors.requiring_layers():
            return compare.measure(stored, source, pieces)
