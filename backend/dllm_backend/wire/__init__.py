"""What the model's tensors mean. The bridge and `LLM` share it, and so answer alike."""
