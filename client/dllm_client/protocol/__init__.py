"""What client and server agree on: tensors, results, limits, errors and keys."""
