"""How the bundled model is made. Not part of the wheel."""
