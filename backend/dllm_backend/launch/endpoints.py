"""Where `serve` listens, and which of Triton's APIs are open there."""

import argparse
import contextlib
import itertools
import secrets
import socket
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from dllm_backend.errors import StartupError
from dllm_client.protocol.keys import DIGEST_HEADER, KEY_HEADERS, digest

# These APIs change the server for everyone, and any web page could post to them.
CLOSED_APIS = ("logging", "trace", "shared-memory")
CLOSED_HEADER = "closed-unless-serve-has-open-api"  # Triton's refusal shows this name
GATEWAY_PORTS = range(8080, 8180)
FLAGS = ("--http-restricted-api", "--grpc-restricted-protocol")


@dataclass(frozen=True)
class Addresses:
    host: str
    ports: dict[str, int]  # by endpoint: Triton's three, and perhaps openai

    def local(self, endpoint: str) -> str:
        """host:port, for a client on this machine."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{f'[{host}]' if ':' in host else host}:{self.ports[endpoint]}"

    def check_free(self) -> None:
        for one, other in itertools.combinations(self.ports, 2):
            if self.ports[one] == self.ports[other]:
                raise StartupError(
                    f"--{one}-port and --{other}-port are both {self.ports[one]}; change one"
                )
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


def first_free_port(taken: Addresses) -> int:
    for port in GATEWAY_PORTS:
        with contextlib.suppress(StartupError):
            Addresses(taken.host, {"openai": port}).check_free()
            if port not in taken.ports.values():
                return port
    return GATEWAY_PORTS[0]  # whose check will say what is wrong


def access_arguments(
    api_keys: Sequence[str], opened: Collection[str], triton_arguments: list[str]
) -> Iterator[str]:
    """Triton's flags that restrict its APIs, and that forward a caller's key to the models.

    The models check the key of an inference themselves.
    """
    forwarded = "|".join(["x-request-id", "traceparent", *(KEY_HEADERS if api_keys else ())])
    for protocol in ("http", "grpc"):
        yield f"--{protocol}-header-forward-pattern=(?i)^({forwarded})$"
    # No header can hold a line break, so not even someone who reads the command line gets in.
    impossible = f"{CLOSED_HEADER}={secrets.token_hex(8)}\n."
    guarded = f"{DIGEST_HEADER}={digest(api_keys[0])}" if api_keys else None
    rules = {api: guarded if api in opened else impossible for api in CLOSED_APIS}
    rules["model-repository"] = guarded
    for flag in FLAGS:
        taken = _restricted_by_user(flag, triton_arguments)  # Triton takes one rule for each
        yield from (
            f"{flag}={api}:{rule}" for api, rule in rules.items() if rule and api not in taken
        )


def _restricted_by_user(flag: str, triton_arguments: list[str]) -> set[str]:
    parser = argparse.ArgumentParser("tritonserver", add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="rules", action="append", default=[])
    rules = parser.parse_known_args(triton_arguments)[0].rules
    return {api for rule in rules for api in rule.partition(":")[0].split(",")}
