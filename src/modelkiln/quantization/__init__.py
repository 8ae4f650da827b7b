"""The methods that choose codes and scales."""

from modelkiln.quantization.base import Finished, Method
from modelkiln.quantization.calibrated import Calibrated
from modelkiln.quantization.plain import Plain

__all__ = ["METHODS", "Calibrated", "Finished", "Method", "Plain"]

METHODS = (Plain, Calibrated)
