"""Decides which rows go into each forward pass. Knows nothing of tensors or Triton."""
