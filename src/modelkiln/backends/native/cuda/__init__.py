"""The GPU's kernels for linear layers and attention, and NVIDIA's compiler."""
