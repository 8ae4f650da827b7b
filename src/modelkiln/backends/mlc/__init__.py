"""mlc-llm. It brings its own `tvm` module, so it runs in an interpreter of its own."""
