"""API keys: where they come from, and how they travel."""

import hashlib
import os
from collections.abc import Iterable

KEY_VARIABLE, ADMIN_KEY_VARIABLE = "DLLM_API_KEY", "DLLM_ADMIN_KEY"
# A request parameter, since Triton shows a model no header of a call to /generate.
KEY_PARAMETER = "api_key"
KEY_HEADERS = ("authorization", "x-api-key")
# Triton itself checks this one, against a value on its command line, where no key may stand.
DIGEST_HEADER = "x-api-key-sha256"


def key_from_environment(variable: str = KEY_VARIABLE) -> str | None:
    """A secret that was made from a file often ends with a line break."""
    return os.environ.get(variable, "").strip() or None


def keys_in(headers: Iterable[tuple[str, str]]) -> list[str]:
    keys = []
    for name, value in headers:
        scheme, _, token = value.partition(" ")
        if name.lower() == "x-api-key":
            keys.append(value.strip())
        elif (name.lower(), scheme.lower()) == ("authorization", "bearer"):
            keys.append(token.strip())
    return keys


def digest(key: str) -> str:
    """Keys are compared by this, so the time that it takes tells nothing about them."""
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
