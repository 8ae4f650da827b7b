"""Compiles model libraries: with our own compiler on apache-tvm, or with mlc-llm."""
