"""Our converter and compiler, on apache-tvm. Importing this package does not import TVM."""

from modelkiln.backends.base import Backend
from modelkiln.backends.native.compiler import NativeCompiler
from modelkiln.backends.native.converter import NativeConverter
from modelkiln.backends.native.installation import describe

BACKEND = Backend(NativeConverter, NativeCompiler, describe)
