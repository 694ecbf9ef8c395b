"""Images in prompts: finding them, decoding them, and having them encoded."""
