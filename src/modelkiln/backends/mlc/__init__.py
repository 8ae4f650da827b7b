"""mlc-llm as a backend."""
