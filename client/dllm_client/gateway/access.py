"""Who may call the gateway and how, and the flags that say so."""

import argparse
import re
import ssl
from dataclasses import dataclass, field
from typing import Any

from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.keys import ADMIN_KEY_VARIABLE, key_from_environment

ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*://[^/\s*?#@]+)/?|(\*)")
HOST = re.compile(r"(?:([\w.-]+)|\[([0-9a-f:.]+)\])(?::\d*)?")


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    origins: tuple[str, ...] = ()  # of the web pages that may call it
    hosts: tuple[str, ...] = ()  # the names that it may be called by, besides this machine's own
    tls_cert: str | None = None
    tls_key: str | None = None
    admin_key: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Access":
        cert, key = args.openai_tls_cert, args.openai_tls_key
        if (cert, key) != (None, None):
            _check_certificate(cert, key)
        api_keys = args.api_key or filter(None, [key_from_environment()])
        return cls(
            api_keys=tuple(api_keys),
            origins=tuple(args.cors_origin),
            hosts=tuple(args.allowed_host),
            tls_cert=cert,
            tls_key=key,
            admin_key=key_from_environment(ADMIN_KEY_VARIABLE),
        )


def add_access_flags(parser: argparse.ArgumentParser) -> None:
    text = "A key that callers must send (DLLM_API_KEY keeps one out of `ps`)"
    add_repeated(parser, "--api-key", text, type=_api_key)
    text = "A name that the OpenAI gateway may be called by, or * for all"
    add_repeated(parser, "--allowed-host", text, type=_host, metavar="NAME")
    text = "A site whose pages may call the OpenAI gateway, or * for all"
    add_repeated(parser, "--cors-origin", text, type=_origin, metavar="ORIGIN")
    parser.add_argument(
        "--openai-tls-cert", metavar="FILE", help="A PEM chain, to serve the gateway over HTTPS."
    )
    parser.add_argument(
        "--openai-tls-key", metavar="FILE", help="Its private key, unless that file holds it too."
    )


def _check_certificate(cert: str | None, key: str | None) -> None:
    """Fails early, before the weights are loaded."""
    if cert is None:
        raise InvalidRequest("--openai-tls-key needs --openai-tls-cert")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise InvalidRequest(
            f"can't use --openai-tls-cert {cert} with the key in {key or cert}: {error.strerror}. "
            "They must be PEM files that match, and the key must have no passphrase"
        ) from None


def host_name(header: str) -> str | None:
    """Of a Host header: in lower case, with no port. None if it is not one."""
    match = HOST.fullmatch(header.lower())
    return match and (match[1] or match[2]).removesuffix(".")


def _api_key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text.strip()


def _host(text: str) -> str:
    if not (name := text if text == "*" else host_name(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a host's name, such as chat.example")
    return name


def _origin(text: str) -> str:
    """As a browser sends it: in lower case, with no path and no default port."""
    if not (match := ORIGIN.fullmatch(text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not an origin, such as https://example.com")
    origin = match[1] or match[2]
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.split(":")[0], ""))


def add_repeated(parser: argparse.ArgumentParser, flags: str, text: str, **options: Any) -> None:
    text += "; may be repeated."
    parser.add_argument(*flags.split(), action="append", default=[], help=text, **options)
