"""Delivers Hugging Face models as checked MLC LLM artifacts.

The public API is what this module and `modelkiln.airflow` export.
"""

from typing import TYPE_CHECKING, Any

from modelkiln.errors import InputError, KilnError

if TYPE_CHECKING:
    from modelkiln.client.pull import Pulled, pull

__version__ = "0.3.0"
__all__ = ["InputError", "KilnError", "Pulled", "__version__", "pull"]


def __getattr__(name: str) -> Any:
    """Importing the store only on use keeps every other entry point quick to start."""
    if name in ("pull", "Pulled"):
        import importlib

        return getattr(importlib.import_module("modelkiln.client.pull"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
