"""Workers run the scheduler's batches: a forward pass, then a step of each algorithm."""
