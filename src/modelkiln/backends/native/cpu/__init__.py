"""The CPU's kernels for linear layers and attention."""
