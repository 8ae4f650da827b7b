"""Takes a whole model through calibration, a layer at a time, and writes its shards."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from modelkiln._util.machine import usable_memory
from modelkiln._util.tensors import Tensor
from modelkiln._util.text import size
from modelkiln.errors import KilnError
from modelkiln.families import Param, Transformer
from modelkiln.families.layer import BY_HEAD
from modelkiln.quantization.calibrated import cost, self_generation
from modelkiln.quantization.calibrated.experts import ExpertQuantizer
from modelkiln.quantization.calibrated.forward import (
    MATRICES,
    ROUNDED_PLAINLY,
    STACKED,
    Forward,
    key,
)
from modelkiln.quantization.calibrated.gptq import Gptq, QuantizedMatrix, table_gptq
from modelkiln.quantization.calibrated.layers import Batches, LayerQuantizer, States
from modelkiln.quantization.calibrated.mixers import Batch, Tensors
from modelkiln.quantization.calibrated.progress import Progress
from modelkiln.quantization.calibrated.rotation import Rotation, can_rotate
from modelkiln.quantization.calibrated.sensitivity import sensitivities
from modelkiln.quantization.calibrated.tied_embedding import survey
from modelkiln.quantization.plain import write_rounded, write_rows
from modelkiln.reference.layerwise import TABLE_ROWS, Reader, start_torch, stored_reader
from modelkiln.settings import Settings
from modelkiln.weights import mix
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.formats import Bits, format_of, stored_tensors
from modelkiln.weights.kernels import Kernels
from modelkiln.weights.mapping import Mapped, map_checkpoint
from modelkiln.weights.packing import packed_rows
from modelkiln.weights.shards import ShardWriter

log = logging.getLogger(__name__)
_BATCH = 1024
"""The tokens in a batch."""
_MAX_STRETCH_KL = 0.05
"""The most KL that stretching a tied embedding may cost, since rotating may gain no more."""
_ROTATION_SAVES = 0.5
"""What rotating is taken to save, as a share of the KL that rounding then costs."""
_STORED = 0.02
"""How far a tensor may move in being stored: several roundings to bfloat16."""


@dataclass(frozen=True)
class CalibrationSet:
    """What a model is calibrated on."""

    sequences: list[list[int]]
    written: int = 0
    """How many tokens the model generates itself, beside `sequences`."""
    prefix: tuple[int, ...] = ()
    active_vocab_size: int = 0


def _sample(texts: list[torch.Tensor]) -> torch.Tensor:
    """Sequences of one length, taken evenly from the texts, for the passes before rounding."""
    length = texts[-1].shape[1]
    ids = torch.cat([p for text in texts for p in text.split(length, 1) if p.shape[1] == length])
    count = max(cost.surveyed(ids.numel()) // length, 1)
    return ids[torch.arange(count) * len(ids) // count]


class Calibration:
    def __init__(
        self,
        transformer: Transformer,
        tensors: Mapping[str, Tensor],
        quantization: str,
        folder: Path,
        settings: Settings,
        budget: int | None = None,
    ) -> None:
        """`budget` is the bytes within which q4f16_mix chooses its widths."""
        self.budget = budget
        self.bits: Bits = {}
        self.transformer, self.quantization, self.folder = transformer, quantization, folder
        self.kernels = Kernels(settings.cache)
        mapped = {item.param.name: item for item in map_checkpoint(transformer, tensors)}
        self._mapped, self._settings = mapped, settings
        device = start_torch(settings.thread_count)
        self.forward = Forward(
            transformer, lambda p, *rows: self._read(mapped[p.name], *rows), device
        )

    @cached_property
    def writer(self) -> ShardWriter:
        """The shards, which are laid out once the widths are known."""
        tensors = stored_tensors(self.transformer, self.quantization, self.bits)
        return ShardWriter(self.folder, tensors, lambda _: None)

    @cached_property
    def stored(self) -> Reader:
        return stored_reader(self.writer.tensors(), self.quantization)

    def _read(self, item: Mapped, start: int, stop: int) -> torch.Tensor:
        rows = item.exact_rows(self.kernels, start, stop)
        if not max(-rows.min(), rows.max()) <= torch.finfo(torch.float16).max:
            # Plain rounding's reading says what is wrong, if anything is for this format.
            item.rows(self.kernels, start, stop, format_of(item.param, self.quantization).dtype)
        return torch.from_numpy(rows)

    def run(self, dataset: CalibrationSet, label: str = "", limit: float | None = None) -> None:
        """Calibrate and write the shards. It fails early if it will not fit `limit` seconds."""
        forward, transformer = self.forward, self.transformer
        texts = [torch.tensor(dataset.sequences, device=forward.device)]
        needed = cost.memory(transformer, texts[0].numel(), dataset.written, mix=bool(self.budget))
        if limit and forward.device.type == "cpu" and needed > usable_memory():
            raise KilnError(
                f"Calibrating without a GPU that torch can use needs {size(needed)} of memory, "
                f"and has {size(usable_memory())}. Give it more, or check the GPU's driver."
            )
        work = cost.work(transformer, texts[0].numel(), dataset.written, mix=bool(self.budget))
        progress = Progress(label, work, limit)
        if dataset.written:
            prefix, active = list(dataset.prefix), dataset.active_vocab_size
            texts.append(self_generation.write(forward, prefix, active, dataset.written, progress))
        batches = [ids for text in texts for ids in text.split(max(_BATCH // text.shape[1], 1))]

        rotation, last = self._choose(_sample(texts), label, progress)
        self._write_vectors(None, rotation.final)
        self._write_plainly()
        exact, rough = self._first_states(rotation, batches, last, progress)
        beside = [forward.batch(ids) for ids in batches]
        both = beside, [Batch(batch.layer_inputs) for batch in beside]
        for number in range(len(transformer.layers)):
            exact, rough = self._layer(number, rotation, exact, rough, both)
            progress.advance("layers", 1 / len(transformer.layers))
        if head := forward.tables.get("head"):
            last = torch.cat([x.flatten(0, 1) for x in rough])
            self._table(head, rotation, last, torch.zeros(0, dtype=torch.long), progress)
        self.writer.close()
        if not transformer.has_experts:
            changes = {key: tensor.cpu().numpy() for key, tensor in rotation.changes.items()}
            ChangeOfBasis(changes).save(self.folder)

    def _write_plainly(self) -> None:
        """Write the parts that give each layer its own embedding, which no basis changes."""
        own = [item for item in self._mapped.values() if item.param.role in ROUNDED_PLAINLY]
        write_rounded(self.writer, own, self.quantization, self._settings)

    def _choose(
        self, sample: torch.Tensor, label: str, progress: Progress
    ) -> tuple[Rotation, torch.Tensor | None]:
        """Choose any widths, and return the rotation with a tied model's last states in it."""
        forward, transformer, final = self.forward, self.transformer, self.forward.read(None)
        found = None if "head" in forward.tables else survey(forward, sample, progress)
        rotatable, price = can_rotate(transformer, final), found.kl if found else 0
        rotate = rotatable and price <= _MAX_STRETCH_KL
        stretch = found.stretch if found and rotate else None
        rotation = Rotation(transformer, final, rotate=rotate, stretch=stretch)
        if self.budget:
            costs = sensitivities(forward, rotation, sample, progress)
            self.bits, kl = mix.allocate(transformer, costs, self.budget)
            log.info("%s: the widths are expected to cost a KL of %.3f", label, kl)
            if rotate and price > _ROTATION_SAVES * kl:
                rotate, rotation = False, Rotation(transformer, final, rotate=False)
        if found and rotatable:
            verdict = "it is rotated" if rotate else "it is not"
            log.info("%s: to rotate it costs a KL of %.3f, so %s", label, price, verdict)
        return rotation, rotation.states(found.last.flatten(0, 1)) if found else None

    def _first_states(
        self, rotation: Rotation, batches: States, last: torch.Tensor | None, progress: Progress
    ) -> tuple[States, States]:
        used = torch.cat([ids.flatten() for ids in batches]).unique()
        wanted = {"embed": used, "positions": torch.arange(max(ids.shape[1] for ids in batches))}
        tables = {
            role: self._table(param, rotation, last, wanted[role], progress)
            for role, param in self.forward.tables.items()
            if role in wanted
        }
        places = [torch.searchsorted(used, ids.contiguous()) for ids in batches]
        exact, rough = (
            [self.forward.embed({r: both[n] for r, both in tables.items()}, ids) for ids in places]
            for n in (0, 1)
        )
        return exact, rough

    def _table(
        self,
        param: Param,
        rotation: Rotation,
        last: torch.Tensor | None,
        wanted: torch.Tensor,
        progress: Progress,
    ) -> torch.Tensor:
        """Quantize and write an embedding or head. Returns the `wanted` rows, exact and rounded."""
        forward, is_head = self.forward, param == self.forward.head
        if is_head and last is not None:
            gptq = table_gptq(forward.norm(rotation.final, "final_norm", last))
        else:
            gptq = Gptq(torch.eye(self.transformer.hidden, device=forward.device))
        kept, wanted = [], wanted.to(forward.device)
        for start in range(0, param.shape[0], TABLE_ROWS):
            rows = rotation.table(forward.rows(param, start, start + TABLE_ROWS), is_head=is_head)
            rounded = gptq.round(rows, format_of(param, self.quantization, self.bits))
            self._write_matrix(param, start, rounded)
            here = wanted[(wanted >= start) & (wanted < start + TABLE_ROWS)] - start
            kept.append(torch.stack([rows[here], rounded.values()[here]]))
            progress.advance("tables", len(rows) / sum(p.shape[0] for p in forward.tables.values()))
        return torch.cat(kept, 1)

    def _layer(
        self, number: int, rotation: Rotation, exact: States, rough: States, batches: Batches
    ) -> tuple[States, States]:
        params = {key(p): p for p in self.forward.params if p.layer == number}
        stored = {role: [params[role]] for role in (*MATRICES, *BY_HEAD) if role in params}
        stored["qkv"] = [params[role] for role in STACKED if role in params]
        forms = {
            role: format_of(parts[0], self.quantization, self.bits)
            for role, parts in stored.items()
        }
        tensors = rotation.layer(number, self.forward.read(number))
        quantizer = ExpertQuantizer if "router" in tensors else LayerQuantizer
        done = quantizer(self.forward, number, tensors, forms).run(exact, rough, batches)
        rotation.changes |= {f"{number}.{role}.smoothing": f for role, f in done.smoothing.items()}
        self._write_vectors(number, done.vectors)
        for role, rounded in done.matrices.items():
            counts = [param.shape[0] for param in stored[role]]
            pieces = (rounded.codes.split(counts), rounded.scales.split(counts))
            for param, codes, scales in zip(stored[role], *pieces, strict=True):
                self._write_matrix(param, 0, QuantizedMatrix(codes, scales, rounded.form))
        return done.exact, done.rough

    def _write_vectors(self, layer: int | None, vectors: Tensors) -> None:
        for param in self.forward.params:
            if param.layer == layer and key(param) in vectors and param.role not in ROUNDED_PLAINLY:
                form, values = format_of(param, self.quantization), vectors[key(param)].cpu()
                arrays = (values.to(getattr(torch, form.dtype)).numpy(),)
                write_rows(self.writer, param, form, 0, arrays)
                self._require_stored(param, 0, values)

    def _write_matrix(self, param: Param, start: int, rounded: QuantizedMatrix) -> None:
        form = rounded.form
        scales = rounded.scales.cpu().to(getattr(torch, form.dtype)).numpy()
        arrays = packed_rows(rounded.codes.cpu().numpy(), scales, form)
        write_rows(self.writer, param, form, start, arrays)
        self._require_stored(param, start, rounded.values().cpu())

    def _require_stored(self, param: Param, start: int, values: torch.Tensor) -> None:
        """Read stored rows back, since no later check can compare them with the source's."""
        for at in range(0, len(values), TABLE_ROWS):
            meant = values[at : at + TABLE_ROWS]
            stored = torch.from_numpy(self.stored(param, start + at, start + at + len(meant)))
            if not (stored - meant).norm() <= _STORED * meant.norm() + 1e-6:
                raise KilnError(
                    f"Calibration gave {param.name} values that {self.quantization} did not keep. "
                    'Set "calibrate": false, and report it.'
                )
