"""JSON schemas and other grammars, enforced by llguidance."""
