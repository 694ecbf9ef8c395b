"""Parameters, prompts and conversations, checked and built into a Request."""
