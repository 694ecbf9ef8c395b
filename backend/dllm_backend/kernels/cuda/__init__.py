"""Kernels in the Triton language, for CUDA. Each is an operator, so that it can be traced."""
