"""Attention over the paged KV pool: rotating the heads, storing keys and values, and attending."""
