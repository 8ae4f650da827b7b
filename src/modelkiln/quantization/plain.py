"""mlc-llm's plain rounding, streamed a block of rows at a time so that memory stays flat."""

import math
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from modelkiln import families
from modelkiln._util.tensors import Array, Tensor
from modelkiln.families import Param, Transformer
from modelkiln.manifest import names
from modelkiln.quantization.base import Finished, Method
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.weights.formats import TILE, Bits, Format, format_of, stored_tensors
from modelkiln.weights.kernels import Kernels
from modelkiln.weights.mapping import Mapped, map_checkpoint
from modelkiln.weights.shards import ShardWriter

_BLOCK = 2**19
"""Values in a block: few enough to stay in a core's cache between the two kernels."""
_TRANSPOSED_BLOCK = 2**23
"""A transposed block takes one write for each column, so it is made taller."""

Block = tuple[Mapped, Format, int, int]


@dataclass(frozen=True)
class Plain(Method):
    """Rounding to the nearest code."""

    name = "plain"
    revision = 1
    step = "convert"
    quantizations = names.PLAIN_QUANTIZATIONS

    def key(self) -> None:
        return None

    def write(
        self,
        source: Source,
        quantization: str,
        folder: Path,
        settings: Settings,
        finished: Finished,
    ) -> None:
        convert(
            families.describe(source.config),
            source.tensors(),
            quantization,
            folder,
            settings,
            finished,
        )


def convert(
    transformer: Transformer,
    tensors: Mapping[str, Tensor],
    quantization: str,
    folder: Path,
    settings: Settings,
    finished: Finished = lambda _: None,
    bits: Bits | None = None,
) -> None:
    """Round a whole model. With `bits`, it is q4f16_mix in those widths, to try kernels on."""
    mapped = map_checkpoint(transformer, tensors)
    writer = ShardWriter(folder, stored_tensors(transformer, quantization, bits), finished)
    write_rounded(writer, mapped, quantization, settings, bits)
    writer.close()


def write_rounded(
    writer: ShardWriter,
    mapped: list[Mapped],
    quantization: str,
    settings: Settings,
    bits: Bits | None = None,
) -> None:
    """Write these parameters with mlc-llm's plain rounding."""
    kernels = Kernels(settings.cache)
    blocks = _blocks(mapped, quantization, bits)
    lock, stop = threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not stop.is_set():
                with lock:
                    block = next(blocks, None)
                if block is None:
                    return
                source, form, start, end = block
                values = source.rows(kernels, start, end, form.dtype)
                arrays = kernels.quantize(values, form) if form.bits else (values,)
                write_rows(writer, source.param, form, start, arrays)
        finally:
            stop.set()

    threads = settings.thread_count
    with ThreadPoolExecutor(threads) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(threads)]:
                worker.result()
        finally:
            stop.set()


def write_rows(
    writer: ShardWriter, param: Param, form: Format, start: int, arrays: tuple[Array, ...]
) -> None:
    for tensor, rows in zip(form.stored(param), arrays, strict=True):
        writer.write(tensor.name, start, rows, transposed=form.layout == "columns")


def _blocks(mapped: list[Mapped], quantization: str, bits: Bits | None) -> Iterator[Block]:
    for source in mapped:
        form = format_of(source.param, quantization, bits)
        rows, *columns = source.param.shape
        values = _TRANSPOSED_BLOCK if form.layout == "columns" else _BLOCK
        step = max(values // math.prod(columns) // TILE, 1) * TILE
        for start in range(0, rows, step):
            yield source, form, start, min(start + step, rows)
