"""Kernels that serve both the CPU and the GPU, and the arguments of those written for each."""
