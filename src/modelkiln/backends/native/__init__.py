"""Our converter and compiler, on apache-tvm. Only the processes that compile import TVM."""
