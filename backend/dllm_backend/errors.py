"""The errors that reach users: one for starting up, and one for each way a request can fail."""

from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress

from dllm_client.protocol.errors import TOO_LONG


class StartupError(Exception):
    """The server can't start. The message is the whole explanation."""


class EngineDown(Exception):
    """The worker is dead or stuck. Only a restart can help."""


class OutOfMemory(Exception):
    """A pass did not fit the device's memory. A smaller one may."""


class RequestError(Exception):
    """Ends one request. The message is safe to show to its sender."""

    code = "INTERNAL"
    outcome = "error"


class InvalidRequest(RequestError, ValueError):
    """The only refusal. Any other ValueError is a fault of ours, though pydantic takes both."""

    code = "INVALID_ARG"
    outcome = "invalid"


class TooLong(InvalidRequest):
    """Clients shorten their prompt, or turn to another model, when they see its code."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"{TOO_LONG}: {detail}")


class Cancelled(RequestError):
    code = "CANCELLED"
    outcome = "cancelled"

    def __init__(self) -> None:
        super().__init__("cancelled: the client left or cancelled the request")


class Unavailable(RequestError):
    code = "UNAVAILABLE"

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.outcome = reason


@contextmanager
def as_refusal() -> Iterator[None]:
    """Around a plugin or a library whose way to refuse an input is a ValueError."""
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(str(error)) from None


@contextmanager
def naming_the_context(max_model_len: int) -> Iterator[None]:
    """In OpenAI's words, which LiteLLM and others look for before they fall back."""
    try:
        yield
    except TooLong as error:
        error.args = (f"{error}. This model's maximum context length is {max_model_len} tokens",)
        raise


def internal_error(action: str) -> RequestError:
    return RequestError(f"internal error while {action}; the server's log has the details")


def queue_full(limit: int) -> Unavailable:
    return Unavailable("queue_full", f"the server holds its limit of {limit} requests")


def deadline(allowed_s: float) -> Unavailable:
    return Unavailable("deadline", f"not finished within {allowed_s:.4g} s")


def report_death(death: Future[str], cause: str) -> None:
    """For a worker's `death`. The first cause stands."""
    with suppress(InvalidStateError):
        death.set_result(cause)
