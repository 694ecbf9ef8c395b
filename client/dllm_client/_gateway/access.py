"""Who may call the gateway and how, and the flags that say so."""

import argparse
import os
import re
import ssl
from dataclasses import dataclass

from dllm_client._errors import InvalidRequest

ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*://[^/\s*?#@]+)/?|(\*)")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: tuple[str, ...] = ()  # of the web pages that may call it
    tls_cert: str | None = None
    tls_key: str | None = None

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Access":
        cert, key = args.openai_tls_cert, args.openai_tls_key
        if (cert, key) != (None, None):
            _check_certificate(cert, key)
        return cls(args.api_key, tuple(args.cors_origin), cert, key)


def add_access_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api-key",
        default=os.environ.get("DLLM_API_KEY") or None,
        help="The key that the OpenAI gateway demands. DLLM_API_KEY keeps it out of `ps`.",
    )
    parser.add_argument(
        "--cors-origin",
        action="append",
        default=[],
        type=_origin,
        metavar="ORIGIN",
        help="A site whose pages may call the OpenAI gateway, or * for all; may be repeated.",
    )
    parser.add_argument(
        "--openai-tls-cert",
        metavar="FILE",
        help="Serve the gateway over HTTPS, with this PEM chain.",
    )
    parser.add_argument(
        "--openai-tls-key", metavar="FILE", help="Its private key, unless that file holds it too."
    )


def _check_certificate(cert: str | None, key: str | None) -> None:
    """Now, and not once the weights have loaded."""
    if cert is None:
        raise InvalidRequest("--openai-tls-key needs --openai-tls-cert")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise InvalidRequest(
            f"can't use --openai-tls-cert {cert} with the key in {key or cert}: {error.strerror}. "
            "They must be PEM files that match, and the key must have no passphrase"
        ) from None


def _origin(text: str) -> str:
    """As a browser sends it: in lower case, with no path and no default port."""
    if not (match := ORIGIN.fullmatch(text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not an origin, such as https://example.com")
    origin = match[1] or match[2]
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.split(":")[0], ""))
