"""mlc-llm. It brings its own `tvm` module, so it runs in an interpreter of its own."""

from modelkiln.backends.base import Backend
from modelkiln.backends.mlc.compiler import MlcCompiler
from modelkiln.backends.mlc.converter import MlcConverter
from modelkiln.backends.mlc.installation import describe

BACKEND = Backend(MlcConverter, MlcCompiler, describe)
