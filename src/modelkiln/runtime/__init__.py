"""Runs a delivered folder. It needs TVM's runtime and a tokenizer, and no compiler."""
