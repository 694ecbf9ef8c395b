"""Loads a model, and drives its scheduler. `LLM` is here too."""
