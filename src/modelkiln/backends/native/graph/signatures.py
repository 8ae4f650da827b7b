"""What every library's Relax functions are declared with."""

import json
from typing import Any

from modelkiln.tir import Expr, relax


def tensor(name: str, shape: tuple[Expr, ...], dtype: str) -> Expr:
    return relax.Var(name, relax.TensorType(shape, dtype))


def add_metadata(builder: Any, metadata: dict[str, object]) -> None:
    with builder.function("_metadata", []):
        builder.emit_func_output(relax.StringImm(json.dumps(metadata)))
