"""The methods that choose codes and scales."""

from modelkiln.quantization.base import Finished, Method
from modelkiln.quantization.calibrated import Calibrated
from modelkiln.quantization.plain import Plain

__all__ = ["METHODS", "Calibrated", "Finished", "Method", "Plain"]

METHODS: list[type[Method]] = [Calibrated, Plain]
"""A build gets the first method that its converter offers and its builder can afford."""
