"""Checkpoints that are stored quantized: what their config says, and how their tensors lie."""
