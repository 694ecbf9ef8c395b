"""Takes only as many connections as the process has files for. The others wait in the kernel.

uvicorn accepts all that come, and never closes one that says nothing.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Coroutine
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from dllm_client.gateway.open_files import raise_file_limit

SPARE_FILES = 128  # for the rest of the process, which under `serve` holds the supervisor
BACKLOG = 4096
SILENT_S = 10  # for a new connection to send a request's headers
# Callers must drop an idle connection first, or a request can cross our closing of it and be lost.
# httpx does so after 5 s, which is uvicorn's default too, and most load balancers after 60.
KEEP_ALIVE_S, CROWDED_KEEP_ALIVE_S = 75, 2
SWEEP_S, FULL_PAUSE_S = 0.5, 0.02


class BoundedServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, files_per_call: int) -> None:
        config.app = partial(self._ask_to_leave_if_full, config.app)  # type: ignore[arg-type]
        config.interface = "asgi3"
        config.backlog = BACKLOG
        config.timeout_keep_alive = KEEP_ALIVE_S
        config.http = H11Protocol
        super().__init__(config)
        self._max_connections = max(1, (raise_file_limit() - SPARE_FILES) // files_per_call)
        self._tasks: set[asyncio.Task[None]] = set()
        self._opening = 0  # accepted, and not yet among uvicorn's connections

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for server in self.servers:  # it has bound the sockets, and we take them over
            for bound in server.sockets:
                self._spawn(self._accept(socket.socket(fileno=os.dup(bound.fileno()))))
            server.close()
        self.servers = []
        self._spawn(self._close_idle())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await super().shutdown(sockets)

    @property
    def _is_full(self) -> bool:
        return len(self.server_state.connections) + self._opening >= self._max_connections

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                with contextlib.suppress(OSError):  # the caller has left, or files are short
                    while not self._is_full:
                        accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
                        self._opening += 1
                        self._spawn(self._open(accepted))
                await asyncio.sleep(FULL_PAUSE_S)

    async def _open(self, accepted: socket.socket) -> None:
        tls = self.config.ssl
        loop = asyncio.get_running_loop()
        protocol = partial(H11Protocol, self.config, self.server_state, self.lifespan.state)
        try:
            await loop.connect_accepted_socket(
                protocol, accepted, ssl=tls, ssl_handshake_timeout=SILENT_S if tls else None
            )
        except OSError:  # a handshake that failed
            accepted.close()
        finally:
            self._opening -= 1

    async def _close_idle(self) -> None:
        """Idle time is counted in sweeps, so time in which the loop was too busy does not count."""
        idle: dict[tuple[Any, Any], float] = {}  # seconds, by connection and its last request
        while True:
            await asyncio.sleep(SWEEP_S)
            connections = cast(set[H11Protocol], self.server_state.connections)
            pairs = ((own, own.cycle) for own in connections)
            idle = {
                (connection, last): idle.get((connection, last), -SWEEP_S) + SWEEP_S
                for connection, last in pairs
                if last is None or last.response_complete
            }
            kept_s = CROWDED_KEEP_ALIVE_S if self._is_full else KEEP_ALIVE_S
            for (connection, last), seconds in idle.items():
                if seconds >= (kept_s if last else SILENT_S):
                    connection.transport.close()

    async def _ask_to_leave_if_full(
        self, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Sends `Connection: close` when full, or busy callers would keep waiting ones out."""

        async def send_with_notice(message: Message) -> None:
            if message["type"] == "http.response.start" and self._is_full:
                MutableHeaders(scope=message)["connection"] = "close"
            await send(message)

        await app(scope, receive, send_with_notice)
