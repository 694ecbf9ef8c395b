"""Tensor parallelism. Rank 0 keeps the scheduler and the sampler, and leads the others' passes."""
