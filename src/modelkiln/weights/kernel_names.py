"""What the converter's kernels and their callers agree on."""

from modelkiln.weights.formats import Format

CAST_STEP = 32


def cast_name(source: str, dtype: str) -> str:
    return f"cast_{source}_{dtype}"


def quantize_name(form: Format) -> str:
    return f"quantize_{form.bits}_{form.dtype}_{'ft' if form.layout == 'ft' else 'rows'}"
