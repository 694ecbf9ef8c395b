"""What the model's tensors mean. It needs no Triton, unlike the bridge that uses it."""
