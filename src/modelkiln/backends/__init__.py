"""What converts weights and compiles libraries: our own code on apache-tvm, or mlc-llm."""
