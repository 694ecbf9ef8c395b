"""Triton's two protocols."""
