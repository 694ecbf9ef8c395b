"""An answer's tokens as text, thoughts and calls, while they arrive."""
