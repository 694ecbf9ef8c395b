"""The tensor operations that decide speed.

Each is an `Operation` with a list of candidate kernels that ends in plain torch. Once a model has
loaded, `selection.py` checks and times the candidates on this machine, and binds the best.
"""
