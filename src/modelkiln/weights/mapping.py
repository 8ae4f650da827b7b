"""Finds each parameter's rows in a checkpoint, and refuses one that has fewer or more."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from modelkiln._util import text
from modelkiln._util.tensors import FLOATS, Array, FileTensor, Tensor, numpy_dtype
from modelkiln.errors import InputError
from modelkiln.families import Param, Transformer
from modelkiln.source.tensor_names import HEAD, bare, by_bare_name
from modelkiln.weights import unexpected_keys
from modelkiln.weights.kernels import Kernels


@dataclass(frozen=True)
class Piece:
    """Neighbouring rows of one source tensor."""

    name: str
    tensor: Tensor
    start: int
    count: int


@dataclass(frozen=True)
class Mapped:
    """A parameter, as the pieces that stack up to it."""

    param: Param
    pieces: list[Piece]

    def _blocks(self, start: int, stop: int) -> Iterator[tuple[Piece, Array]]:
        for piece in self.pieces:
            low, high = max(start, 0), min(stop, piece.count)
            if low < high:
                yield piece, piece.tensor.bits_of_rows(piece.start + low, piece.start + high)
            start, stop = start - piece.count, stop - piece.count

    def rows(self, kernels: Kernels, start: int, stop: int, dtype: str) -> Array:
        """Some rows in `dtype`, rounded as mlc-llm rounds them before it quantizes."""
        blocks = [self._cast(kernels, *block, dtype) for block in self._blocks(start, stop)]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def exact_rows(self, kernels: Kernels, start: int, stop: int) -> Array:
        """Some rows in float32, with no rounding."""
        blocks = self._blocks(start, stop)
        values = np.concatenate([kernels.cast(b, p.tensor.dtype, "float32")[0] for p, b in blocks])
        return values + 1 if self.param.part.plus_one else values

    def _cast(self, kernels: Kernels, piece: Piece, raw: Array, dtype: str) -> Array:
        source_dtype = piece.tensor.dtype
        if self.param.part.adds_exactly:
            raw, source_dtype = kernels.cast(raw, source_dtype, "float32")[0] + 1, "float32"
        elif self.param.part.plus_one:
            one = np.ones(1, numpy_dtype(source_dtype))
            raw = raw.view(one.dtype) + one  # rounded to the source's dtype, as in mlc-llm
        values, finite = kernels.cast(raw, source_dtype, dtype)
        if finite:
            return values
        worst = float(np.abs(kernels.cast(raw, source_dtype, "float32")[0]).max())
        if not np.isfinite(worst):
            raise InputError(
                f"{piece.name} holds {'NaN' if np.isnan(worst) else 'infinity'}. The checkpoint "
                "is damaged: fetch or export it again."
            )
        raise InputError(
            f"{piece.name} holds {worst:g}, past float16's 65504. Use q4f32_1 or q0f32."
        )


def map_checkpoint(transformer: Transformer, tensors: Mapping[str, Tensor]) -> list[Mapped]:
    mapped = _mapped(transformer, tensors)
    _account(transformer, tensors, mapped, values=True)
    return mapped


def preview_checkpoint(transformer: Transformer, tensors: Mapping[str, Tensor]) -> bool:
    """Refuse a checkpoint by names and shapes. Returns whether its values need no more check."""
    return _account(transformer, tensors, _mapped(transformer, tensors), values=False)


def _account(
    transformer: Transformer, tensors: Mapping[str, Tensor], mapped: list[Mapped], *, values: bool
) -> bool:
    used = {piece.name for item in mapped for piece in item.pieces}
    left_out = tuple(f"{module}." for module in (*transformer.left_out, *transformer.unused))
    spare = {
        name: tensor
        for name, tensor in tensors.items()
        if name not in used and not bare(name).startswith(left_out)
    }
    tables = {item.param.role: item.pieces[0] for item in mapped if item.param.layer is None}
    embedding = tables["embed"]
    tied = tables.get("head", embedding).name == embedding.name
    return unexpected_keys.account(spare, embedding.tensor if tied else None, values=values)


def _mapped(transformer: Transformer, tensors: Mapping[str, Tensor]) -> list[Mapped]:
    unexpected_keys.refuse_other_formats(tensors)
    params, saved_as = transformer.params(), by_bare_name(tensors)
    if HEAD not in {bare(name) for param in params for name in param.sources} and HEAD in saved_as:
        # Of two tied tensors, a file may keep either.
        saved_as.setdefault(bare(next(iter(params[0].sources))), saved_as[HEAD])
    return map_params(transformer, params, tensors, saved_as)


def map_params(
    transformer: Transformer,
    params: list[Param],
    tensors: Mapping[str, Tensor],
    saved_as: Mapping[str, str] | None = None,
) -> list[Mapped]:
    """Find some parameters. `saved_as` has the tensors' names by their bare ones."""
    saved_as = saved_as or by_bare_name(tensors)
    problems: list[str] = []
    mapped = [Mapped(p, list(_pieces(transformer, p, tensors, saved_as, problems))) for p in params]
    if problems:
        raise InputError(
            f"The checkpoint does not match config.json: {text.some(problems)}. Check that both "
            "come from the same model, and that no shard is absent."
        )
    return mapped


def _pieces(
    transformer: Transformer,
    param: Param,
    tensors: Mapping[str, Tensor],
    saved_as: Mapping[str, str],
    problems: list[str],
) -> Iterator[Piece]:
    if fused := saved_as.get(bare(param.fused or "")):
        tensor, rows = tensors[fused], param.shape[0]
        expected: tuple[int, ...] = (param.experts, rows // param.experts, param.shape[1])
        if isinstance(tensor, FileTensor) and tensor.shape == expected and tensor.dtype in FLOATS:
            yield Piece(fused, tensor.as_matrix(), 0, rows)
        else:
            problems.append(f"{fused} is {tensor.dtype} {tensor.shape}, not floats of {expected}")
        return
    for wanted, count in param.sources.items():
        if (name := saved_as.get(bare(wanted))) is None:
            problems.append(f"{wanted} is missing")
            continue
        tensor = tensors[name]
        if param.part.transposed:
            tensor = tensor.transposed()
        expected = (count, *param.shape[1:])
        if tensor.shape != expected:
            hint = " (vocab_size)" if param.role in ("embed", "head") else ""
            problems.append(f"{name} is {tensor.shape} and should be {expected}{hint}")
        elif tensor.dtype not in FLOATS:
            problems.append(f"{name} is {tensor.dtype} and should be bfloat16, float16 or float32")
        elif param.part.by_head:
            attention = transformer.layers[param.layer or 0].attention
            for which in range(3):
                for head in range(attention.heads):
                    start = (3 * head + which) * attention.head_dim
                    yield Piece(name, tensor, start, attention.head_dim)
        else:
            yield Piece(name, tensor, 0, count)
