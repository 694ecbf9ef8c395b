"""What goes into the scheduler's inbox and comes out of its outbox."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class IncomingMessage:
    request_id: str
    type: str
    data: Any = None


@dataclass(frozen=True, slots=True)
class OutgoingMessage:
    """A request gets any number of `stream` messages, then one `result` or one `error`."""

    request_id: str
    type: Literal["stream", "result", "error"]
    data: Any = None
