"""The methods that choose codes and scales."""

from pathlib import Path

from modelkiln.quantization.base import Finished, Method
from modelkiln.quantization.calibrated import Calibrated
from modelkiln.quantization.plain import Plain

__all__ = ["METHODS", "Finished", "Method", "choose_method"]

METHODS = (Plain, Calibrated)


def choose_method(*, calibrate: bool, text_file: Path | None) -> Method:
    return Calibrated(text_file) if calibrate else Plain()
