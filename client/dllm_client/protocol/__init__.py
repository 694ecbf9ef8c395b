"""What client and server agree on: requests, results, their tensors, limits, errors and keys."""
