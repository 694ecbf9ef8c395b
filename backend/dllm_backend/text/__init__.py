"""From what a user sends to a Request, and from tokens back to text."""
