"""How the kit compares two results."""

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.runtime.probe import relative_error


def require_close(what: str, got: Array, expected: Array, tolerance: float) -> float:
    error = relative_error(got, expected)
    if not error < tolerance:
        raise CheckError(f"{what} is {error:.2%} off, and {tolerance:.1%} is allowed.")
    return error
