"""`dllm-triton generate --input FILE`: a result for each line, in order, resumable."""
