"""The secrets among a request's parameters: its API key, and the key that can cancel it."""

import hashlib
import os
from pathlib import Path
from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_client.protocol.errors import UNAUTHORIZED
from dllm_client.protocol.keys import (
    ADMIN_KEY_VARIABLE,
    KEY_HEADERS,
    KEY_PARAMETER,
    digest,
    key_from_environment,
    keys_in,
)

# Only `serve` sets these three.
DIGESTS_VARIABLE, SECRET_VARIABLE = "_DLLM_KEY_DIGESTS", "_DLLM_SECRET"
ADMIN_DIGEST_VARIABLE = "_DLLM_ADMIN_DIGEST"
# A request with ABORT_KEY cancels those whose CALL_KEY has the same value.
CALL_KEY, ABORT_KEY = "call_key", "abort_call_key"
MIN_CALL_KEY = 16  # characters


class Keyring:
    """The API keys of this server, if it has any."""

    def __init__(self) -> None:
        self._digests = set(os.environ.get(DIGESTS_VARIABLE, "").split())
        if key := key_from_environment():
            self._digests.add(digest(key))
        key = key_from_environment(ADMIN_KEY_VARIABLE)
        self._admin_digest = digest(key) if key else os.environ.get(ADMIN_DIGEST_VARIABLE)
        if self._digests and self._admin_digest:
            self._digests.add(self._admin_digest)

    def require_admin(self, key: str | None) -> None:
        if not self._admin_digest:
            raise InvalidRequest(
                f"{UNAUTHORIZED}: this server takes no admin calls, since it was started without "
                f"{ADMIN_KEY_VARIABLE}"
            )
        if key is None or digest(key) != self._admin_digest:
            raise InvalidRequest(f"{UNAUTHORIZED}: an admin call needs the admin key")

    def take_key(self, parameters: dict[str, Any]) -> str | None:
        """Takes it out of the parameters. With no keys to demand, any passes: a gateway in front
        may have checked it, and it still parts the caches.
        """
        headers = [name for name in parameters if name.lower() in KEY_HEADERS]
        keys = [str(parameters.pop(KEY_PARAMETER))] if KEY_PARAMETER in parameters else []
        keys += keys_in([(name, str(parameters.pop(name))) for name in headers])
        key = next((key for key in keys if not self._digests or digest(key) in self._digests), None)
        if self._digests and key is None:
            raise InvalidRequest(
                f"{UNAUTHORIZED}: the API key is missing or wrong. Send it as the request "
                f"parameter {KEY_PARAMETER}, which on /generate is a field of the body"
            )
        return key


def take_call_keys(parameters: dict[str, Any]) -> tuple[str | None, str | None]:
    """The request's own, and that of the requests which it cancels."""
    for name in parameters.keys() & {CALL_KEY, ABORT_KEY}:
        if not isinstance(key := parameters[name], str) or len(key) < MIN_CALL_KEY:
            raise InvalidRequest(
                f"{name} must be a string that nobody can guess, of {MIN_CALL_KEY} characters "
                "or more"
            )
    return parameters.pop(CALL_KEY, None), parameters.pop(ABORT_KEY, None)


def siblings_secret() -> str:
    """The same in all models of one tritonserver, and unknown to its callers.

    Under a plain tritonserver it rests on the random addresses of that process's code and stack,
    which Linux shows to no other user.
    """
    fields = Path(f"/proc/{os.getppid()}/stat").read_bytes().rpartition(b")")[2].split()
    started_at, addresses = fields[19], fields[23:26]
    given = os.environ.get(SECRET_VARIABLE, "").encode()
    return hashlib.sha256(b" ".join([given, started_at, *addresses])).hexdigest()
