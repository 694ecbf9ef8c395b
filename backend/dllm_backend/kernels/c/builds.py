"""Keeps builds between starts. A cache that is damaged or can't be written costs only time."""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

DIGEST_BYTES = 32  # before the build, since loading half a library would crash the process


def read(name: str) -> bytes | None:
    """Not another user's file: it would be run."""
    with contextlib.suppress(OSError, RuntimeError), _path(name).open("rb") as file:
        digest, build = file.read(DIGEST_BYTES), file.read()
        is_ours = os.fstat(file.fileno()).st_uid == os.getuid()
        return build if is_ours and hashlib.sha256(build).digest() == digest else None
    return None


def write(name: str, build: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        (path := _path(name)).parent.mkdir(0o700, parents=True, exist_ok=True)
        # Renamed into place, since another server may be starting.
        partial = path.with_suffix(f".{secrets.token_hex(8)}")
        partial.write_bytes(hashlib.sha256(build).digest() + build)
        partial.replace(path)


def _path(name: str) -> Path:
    """Raises RuntimeError for a user without a home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dllm-triton", name)
