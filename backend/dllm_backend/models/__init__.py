"""Reading checkpoints, and the networks that they fill."""
