"""Keeps builds and timings between starts. If it is damaged or read-only, that costs only time."""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

DIGEST_BYTES = 32  # a file starts with its SHA-256, since loading half a library would crash


def name_for(kind: str, *recipe: object) -> str:
    """The recipe is all that the content depends on, so a stale file is never found."""
    return f"{kind}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}"


def read(name: str) -> bytes | None:
    """None if it is missing, damaged or another user's, since its content may be run as code."""
    with contextlib.suppress(OSError, RuntimeError), _path(name).open("rb") as file:
        digest, content = file.read(DIGEST_BYTES), file.read()
        is_ours = os.fstat(file.fileno()).st_uid == os.getuid()
        return content if is_ours and hashlib.sha256(content).digest() == digest else None
    return None


def write(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        (path := _path(name)).parent.mkdir(0o700, parents=True, exist_ok=True)
        # Renamed into place, since another server may be starting.
        partial = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            partial.write_bytes(hashlib.sha256(content).digest() + content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _path(name: str) -> Path:
    """Raises RuntimeError for a user without a home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dllm-triton", name)
