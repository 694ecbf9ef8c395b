"""Tells the gateway's callers from strangers.

A browser lets any page post to any address, and a page can point its own name at loopback. It
can't know a key, so without keys the headers that give it away decide.
"""

from starlette.datastructures import Headers

from dllm_client.gateway.access import Access, host_name
from dllm_client.gateway.errors import ApiError
from dllm_client.protocol.keys import digest, keys_in
from dllm_client.transports.address import is_loopback


class Callers:
    def __init__(self, access: Access, listens_on: str) -> None:
        self._access, self._digests = access, set(map(digest, access.api_keys))
        # Elsewhere than on loopback, only its operator knows its names.
        self._checks_host = is_loopback(listens_on) or bool(access.hosts)

    def admit(self, headers: Headers) -> str | None:
        """Returns the caller's key, if the gateway has keys. Raises ApiError."""
        if not self._digests:
            self._check_host(headers.get("host"))
            self._check_origin(headers.get("origin"), headers.get("host"))
            return None
        pairs = (
            (name.decode("latin-1"), own.decode(errors="replace")) for name, own in headers.raw
        )
        for key in keys_in(pairs):
            if digest(key) in self._digests:
                return key
        raise ApiError(401, "invalid_api_key", "the API key is missing or wrong")

    def _check_host(self, header: str | None) -> None:
        if header is None or not self._checks_host:
            return
        name = host_name(header)
        if not (is_loopback(name) or {name, "*"} & set(self._access.hosts)):
            remedy = "start the gateway with that name in --allowed-host, or with an API key"
            raise ApiError(403, "host_not_allowed", f"the host {header!a:.80} is foreign; {remedy}")

    def _check_origin(self, origin: str | None, host: str | None) -> None:
        if origin in (None, f"http://{host}", f"https://{host}"):
            return
        if not {origin, "*"} & set(self._access.origins):
            remedy = "start the gateway with it in --cors-origin, or with an API key"
            message = f"the origin {origin!a:.80} is foreign; {remedy}"
            raise ApiError(403, "origin_not_allowed", message)
