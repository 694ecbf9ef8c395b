"""Where `serve` listens."""

import contextlib
import socket
from dataclasses import dataclass

from dllm_backend.errors import StartupError


@dataclass(frozen=True)
class Addresses:
    host: str
    ports: dict[str, int]  # by endpoint: Triton's three, and perhaps openai

    def local(self, endpoint: str) -> str:
        """host:port, for a client on this machine."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{f'[{host}]' if ':' in host else host}:{self.ports[endpoint]}"

    def check_free(self) -> None:
        with contextlib.ExitStack() as held:
            for endpoint, port in self.ports.items():
                family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
                try:
                    held.enter_context(socket.create_server((self.host, port), family=family))
                except OSError as error:
                    reason = str(error.strerror).partition(" (")[0]
                    raise StartupError(
                        f"can't listen on {self.host} port {port} (--{endpoint}-port): {reason}"
                    ) from None
