"""Which model this is, so that a batch's results can belong to one.

Result files store the fingerprint, so what goes into it must stay as it is.
"""

import contextlib
import hashlib
import json
import secrets
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_client.protocol.errors import MODEL_CHANGED
from dllm_client.protocol.requests import EXPECTED_FINGERPRINT, IDENTIFY


class ModelIdentity:
    """The weights are read when it is first asked for, which spares other starts that time."""

    def __init__(
        self, name: str, weights: Sequence[Path], files: Sequence[Path], settings: Mapping[str, Any]
    ) -> None:
        """`files` are the small ones, and `settings` are those that change answers."""
        self._name, self._weights = name, weights
        self._rest = [list(map(_digest, files)), settings]
        self._as_loaded = self._versions()
        self._fingerprint: str | None = None
        self._lock = threading.Lock()

    def describe(self) -> dict[str, str]:
        return {"model": self._name, "fingerprint": self.fingerprint()}

    def check(self, parameters: Mapping[str, Any]) -> Mapping[str, Any]:
        """Refuses a request that is meant for another model. Returns its other parameters."""
        expected = (others := dict(parameters)).pop(EXPECTED_FINGERPRINT, None)
        if expected is not None and expected != self.fingerprint():
            raise InvalidRequest(
                f"{MODEL_CHANGED}: the server now has {self._name!r} ({self.fingerprint()})"
            )
        return others

    def note_update(self) -> None:
        """No files hold the weights from now on, so nothing can resume on them once they go."""
        with self._lock:
            self._fingerprint = secrets.token_hex(8)

    def must_read_for(self, parameters: Mapping[str, Any]) -> bool:
        is_asked = IDENTIFY in parameters or EXPECTED_FINGERPRINT in parameters
        return is_asked and self._fingerprint is None

    def fingerprint(self) -> str:
        with self._lock:
            if self._fingerprint is None:
                text = json.dumps([self._digests(), *self._rest], sort_keys=True)
                self._fingerprint = hashlib.sha256(text.encode()).hexdigest()[:16]
            return self._fingerprint

    def _digests(self) -> list[str]:
        with contextlib.suppress(OSError), ThreadPoolExecutor(4, "dllm-digest") as threads:
            digests = list(threads.map(_digest, self._weights))
            if self._versions() == self._as_loaded:
                return digests
        raise InvalidRequest(
            f"{MODEL_CHANGED}: the weight files of {self._name!r} have changed since it was "
            "loaded, so no result could say what made it; load the model again"
        )

    def _versions(self) -> list[tuple[int, int]]:
        return [(own.st_size, own.st_mtime_ns) for own in map(Path.stat, self._weights)]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
