"""Float32 kernels in C, for a CPU. In torch, most of them would be several operators."""
