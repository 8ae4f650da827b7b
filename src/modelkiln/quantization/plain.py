"""mlc-llm's plain rounding, streamed a block of rows at a time so that memory stays flat."""

import math
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelkiln import families
from modelkiln._util.tensors import Array, Tensor
from modelkiln.errors import InputError
from modelkiln.families import Decoder, Param
from modelkiln.manifest import names
from modelkiln.quantization.base import Finished, Method
from modelkiln.settings import Settings
from modelkiln.source import Source, gptq
from modelkiln.weights.formats import Format, format_of, stored_tensors
from modelkiln.weights.kernels import Kernels
from modelkiln.weights.mapping import Mapped, map_checkpoint
from modelkiln.weights.shards import ShardWriter

REVISION = 1
"""Part of every weights key. Raise it when the same source would give other bytes."""

_BLOCK = 2**19
"""Values in a block: few enough to stay in a core's cache between the two kernels."""
_TRANSPOSED_BLOCK = 2**23
"""A transposed block takes one write for each column, so it is made taller."""

_READ_BY_MLC = {"awq": "q4f16_autoawq", "fp8": "fp8_e4m3fn_bf16_block_scale"}

Block = tuple[Mapped, Format, int, int]


def converts_here(source: Source, quantization: str) -> bool:
    """Whether our converter does it. If not, mlc-llm does."""
    ours = families.covers(source.config) and quantization in names.OWN_QUANTIZATIONS
    method = gptq.method(source.config)
    if method == "gptq" and ours:
        gptq.read_settings(source.config)
    elif method and not quantization.startswith(_READ_BY_MLC.get(method, " ")):
        other = (
            f", or the quantization {_READ_BY_MLC[method]} with mlc-llm"
            if method in _READ_BY_MLC
            else ""
        )
        raise InputError(
            f"{source.label} is already quantized with {method}, which cannot be turned into "
            f"{quantization}. Use the base model that it was made from{other}."
        )
    return ours


class Plain(Method):
    name = "plain"
    revision = 1
    step = "convert"
    quantizations = names.OWN_QUANTIZATIONS

    def memory(self, decoder: Decoder) -> int:
        return 0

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
    decoder: Decoder,
    tensors: Mapping[str, Tensor],
    quantization: str,
    folder: Path,
    settings: Settings,
    finished: Finished = lambda _: None,
) -> None:
    mapped = map_checkpoint(decoder, tensors)
    writer = ShardWriter(folder, stored_tensors(decoder, quantization), finished)
    write_rounded(writer, mapped, quantization, settings)
    writer.close()


def write_rounded(
    writer: ShardWriter, mapped: list[Mapped], quantization: str, settings: Settings
) -> None:
    """Write these parameters with mlc-llm's plain rounding."""
    kernels = Kernels(settings.cache)
    blocks = _blocks(mapped, quantization)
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


def _blocks(mapped: list[Mapped], quantization: str) -> Iterator[Block]:
    for source in mapped:
        form = format_of(source.param, quantization)
        rows, *columns = source.param.shape
        values = _TRANSPOSED_BLOCK if form.layout == "columns" else _BLOCK
        step = max(values // math.prod(columns) // 4, 1) * 4
        for start in range(0, rows, step):
            yield source, form, start, min(start + step, rows)
