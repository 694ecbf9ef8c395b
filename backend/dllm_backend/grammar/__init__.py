"""JSON schemas and other grammars, kept to by llguidance."""
