"""Clients for a dllm-triton server, blocking and asyncio, over gRPC or HTTP."""

from dllm_client.client import AsyncClient, Client
from dllm_client.protocol.errors import (
    Cancelled,
    ConnectionFailed,
    DllmError,
    InvalidRequest,
    ServerError,
    Unavailable,
)
from dllm_client.protocol.results import (
    Canvas,
    Completion,
    Sample,
    Slot,
    Stats,
    TokenChoice,
    TokenLogprob,
)

__all__ = [
    "AsyncClient",
    "Cancelled",
    "Canvas",
    "Client",
    "Completion",
    "ConnectionFailed",
    "DllmError",
    "InvalidRequest",
    "Sample",
    "ServerError",
    "Slot",
    "Stats",
    "TokenChoice",
    "TokenLogprob",
    "Unavailable",
]
