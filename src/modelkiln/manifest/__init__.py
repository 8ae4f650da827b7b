"""Reads a delivery manifest into builds: offline, and with the same result each time."""

from modelkiln.manifest.builds import BuildSpec, Manifest, locate_model
from modelkiln.manifest.reader import load_folder, load_manifest
from modelkiln.manifest.schema import Overrides, PromptCheck, QualityLimits

__all__ = [
    "BuildSpec",
    "Manifest",
    "Overrides",
    "PromptCheck",
    "QualityLimits",
    "load_folder",
    "load_manifest",
    "locate_model",
]
