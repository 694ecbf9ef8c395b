"""What answers a command: a server, or an engine in this process."""

import argparse
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from dllm_client.client import DEFAULT_MODEL, DEFAULT_URL, AsyncClient, Client, send, send_async
from dllm_client.protocol.requests import Inputs
from dllm_client.protocol.results import Completion


async def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Target:
    send: Callable[[Inputs], Generator[Completion]]
    send_async: Callable[[Inputs], AsyncGenerator[Completion]]
    close_async: Callable[[], Awaitable[None]] = _nothing  # in the loop that `send_async` ran in
    concurrency: int = 32  # that suits it
    name: str | None = None  # on a server, if the command gives one


@contextmanager
def remote_target(args: argparse.Namespace) -> Iterator[Target]:
    url, model = args.url or DEFAULT_URL, args.name or DEFAULT_MODEL
    with Client(url, model=model) as client:
        later = AsyncClient(url, model=model)
        yield Target(partial(send, client), partial(send_async, later), later.close, name=args.name)
