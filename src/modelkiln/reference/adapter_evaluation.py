"""What a build asks of transformers and PEFT about its adapters, in a process of its own."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from modelkiln._util.tensors import Array, Tensor
from modelkiln.errors import about
from modelkiln.reference.evaluation import Result, load_source, new_network, sample_tokens
from modelkiln.reference.pretrained import Pretrained
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.engine.lora import read_adapter
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import Settings
from modelkiln.targets import adapter_weights_file
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.design import Design
from modelkiln.weights.lora import lora_modules

if TYPE_CHECKING:
    import torch

    from modelkiln.reference.layerwise import Loaded
    from modelkiln.reference.original import Original


class Saved(NamedTuple):
    """A source for transformers to load, with our own reading of it if transformers cannot."""

    pretrained: Pretrained
    reading: dict[str, Tensor] | None


@dataclass(frozen=True)
class AdapterEvaluation:
    """A call that checks a folder's adapters against PEFT, and measures their quality."""

    base: Saved
    adapters: dict[str, Saved]
    basis: ChangeOfBasis
    design: Design
    folder: Path
    content: str
    settings: Settings
    ends: list[int]

    def __call__(self) -> dict[str | None, Result]:
        """Each adapter's result, and under None the base's logits."""
        from modelkiln.reference import adapted, compare, layerwise, original, tokenization

        design, saved, ends = self.design, self.base.pretrained, self.ends
        device, context = layerwise.start_torch(self.settings.thread_count), design.limits.context
        tokenizer = tokenization.matching_tokenizer(saved, Dialogue(self.folder), self.content)
        pieces, trial = sample_tokens(tokenizer, self.content, context, ends[-1])
        reader = layerwise.stored_reader(read_shards(self.folder), design.quantization)
        stored = layerwise.Loaded(new_network(saved, design, device, context), reader)
        base = Result(None, [], trial, *compare.trial_logits(stored, trial, ends))
        results: dict[str | None, Result] = {None: base}
        # Plain weights have the source's basis, and then PEFT's matrices leave nothing to check.
        before = (
            self._logits(self._load(self.base, device), trial, device)
            if self.basis.arrays
            else None
        )
        shapes = [module.shape for module in lora_modules(design.transformer)]
        for name, own in self.adapters.items():
            with about(f"Its adapter {name}"):
                terms = read_adapter(self.folder / adapter_weights_file(name), shapes)
                ours, source = adapted.Adapted.of(stored, terms), self._load(own, device)
                if isinstance(source, original.Original):
                    adapted.require_pefts_matrices(design.transformer, terms, source, self.basis)
                exact, rounded = compare.trial_logits(ours, trial, ends)
                if before is not None:
                    theirs = self._logits(source, trial, device) - before
                    adapted.require_pefts_effect(exact - base.exact, theirs)
                figures = compare.measure(ours, source, pieces)
                results[name] = Result(figures, [], trial, exact, rounded)
        return results

    def _load(self, saved: Saved, device: "torch.device") -> "Loaded | Original":
        source = load_source(saved.pretrained, self.design, saved.reading, self.settings, device)
        assert source, "it has either transformers' reading or ours"
        return source

    def _logits(
        self, source: "Loaded | Original", trial: list[int], device: "torch.device"
    ) -> Array:
        import torch

        from modelkiln.reference.compare import logits_at

        states = source.hidden_states(torch.tensor([trial], device=device))
        return (
            logits_at(source, states, self.ends, self.design.transformer.vocab_size).cpu().numpy()
        )
