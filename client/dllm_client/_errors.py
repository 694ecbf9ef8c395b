"""What a call can raise, the same over both transports."""

import re

UNAVAILABLE_REASONS = ("queue_full", "deadline", "shutting_down", "engine_down")
TRITON_IS_NOT_READY = re.compile(
    "Server (not ready|exiting)|Request for unknown model: .*(no available versions|ready state)"
)


class DllmError(Exception):
    """The base of all the client's errors."""


class InvalidRequest(DllmError):
    """The request is at fault, and would fail again."""


class Unavailable(DllmError):
    """The server could not answer now. A retry may work."""

    @property
    def reason(self) -> str | None:
        """queue_full, deadline, shutting_down or engine_down, if the model gave one."""
        prefix = str(self).partition(":")[0]
        return prefix if prefix in UNAVAILABLE_REASONS else None


class ConnectionFailed(Unavailable):
    """The server can't be reached, or the connection broke."""


class Cancelled(DllmError):
    """The request was cancelled."""


class ServerError(DllmError):
    """A fault in the server. Its log has the details."""


def error_for(message: str, otherwise: type[DllmError]) -> DllmError:
    """On a stream the status is missing or always the same, so the message decides first."""
    if message.startswith("internal error"):
        return ServerError(message)
    prefix = message.partition(":")[0]
    if prefix in UNAVAILABLE_REASONS or TRITON_IS_NOT_READY.match(message):
        return Unavailable(message)
    return Cancelled(message) if prefix == "cancelled" else otherwise(message)
