"""Drafts: guesses at a canvas's next states, which run beside the true one."""
