"""`dllm-triton check`: holds the served tokens against a run that keeps no keys or values."""
