"""What a call can raise, the same over both transports."""

import difflib
import re
from collections.abc import Iterable

# Triton 2.51 loses status codes, so a message starts with its code and a colon, if it has one.
UNAVAILABLE_REASONS = ("queue_full", "deadline", "shutting_down", "engine_down", "paused")
UNAUTHORIZED, MODEL_CHANGED, TOO_LONG = "unauthorized", "model_changed", "context_length_exceeded"
CODES = (*UNAVAILABLE_REASONS, UNAUTHORIZED, MODEL_CHANGED, TOO_LONG, "cancelled")
TRITON_IS_NOT_READY = re.compile(
    "Server (not ready|exiting)|GRPC server is shutting down"
    "|Request for unknown model: .*(no available versions|ready state)"
)
# The model's refusals never start with a capital, and Triton's own faults nearly always do.
TRITONS_OWN_FAULT = re.compile(
    r"(\[request id: [^]]*\] )?"
    r"((?!Request for unknown model)[A-Z]|fail(ed)? to (?!parse)|unable to |boost::|std::)"
)


class DllmError(Exception):
    """The base of all the client's errors."""


class InvalidRequest(DllmError):
    """The request is at fault, and would fail again."""


class Unavailable(DllmError):
    """The server could not answer now. A retry may work."""

    @property
    def reason(self) -> str | None:
        """One of UNAVAILABLE_REASONS, such as queue_full, if the model gave one."""
        return code_of(self)


class ConnectionFailed(Unavailable):
    """The server can't be reached, or the connection broke."""


class Cancelled(DllmError):
    """The request was cancelled."""


class ServerError(DllmError):
    """A fault in the server. Its log has the details."""


def code_of(error: Exception | str) -> str | None:
    prefix = str(error).partition(":")[0]
    return prefix if prefix in CODES else None


def stops_any_request(error: DllmError) -> bool:
    if isinstance(error, Unavailable):
        return error.reason != "deadline"
    return code_of(error) in (UNAUTHORIZED, MODEL_CHANGED)


def error_for(message: str, otherwise: type[DllmError], *, is_vague: bool = False) -> DllmError:
    """On a stream the status is missing or always the same, so the message decides first.

    `is_vague` says that Triton gives this status to its own faults too.
    """
    if message.startswith("internal error"):
        return ServerError(message)
    code = code_of(message)
    if code in UNAVAILABLE_REASONS or TRITON_IS_NOT_READY.match(message):
        return Unavailable(message)
    if otherwise is InvalidRequest and is_vague and TRITONS_OWN_FAULT.match(message):
        return ServerError(message)
    return Cancelled(message) if code == "cancelled" else otherwise(message)


def nearest(name: str, valid: Iterable[str], likeness: float = 0.7) -> str | None:
    """None if no valid name is near. Case, and hyphens for underscores, make no distance."""
    names = {_plain(own): own for own in valid}
    found = difflib.get_close_matches(_plain(name[:80]), names, n=1, cutoff=likeness)
    return names[found[0]] if found else None


def hint(name: str, valid: Iterable[str]) -> str:
    return f"; the nearest valid one is {found!r}" if (found := nearest(name, valid)) else ""


def _plain(name: str) -> str:
    return name.lower().replace("-", "_").lstrip("_")
