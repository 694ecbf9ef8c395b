"""A checkpoint's tokenizer, its chat template and its special tokens."""
