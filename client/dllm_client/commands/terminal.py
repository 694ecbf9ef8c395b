"""Writing a model's text where a person reads it."""

import re
import sys

# C0 and C1 controls but tab and newline, and the marks that reorder text.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show(text: str) -> None:
    """A terminal gets control characters spelled out. A pipe gets the text as it is."""
    sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()
