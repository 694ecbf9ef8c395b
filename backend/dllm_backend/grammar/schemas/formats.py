"""Formats of strings that llguidance does not know."""

from dllm_backend.grammar.schemas.reading import Schema, also

KNOWN = {
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}
NARROWER = {"url": "uri", "iri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
NARROWER |= {"ip-address": "ipv4", "host-name": "hostname"}

_HEX, _OCTET = "[0-9a-fA-F]", "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_PART = "([A-Za-z0-9._~!$&'()*+,;=@-]|%[0-9A-Fa-f]{2})"
_POINTER = "(/([^/~]|~[01])*)*"
_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_REFERENCE = (
    r"([a-z][a-z0-9+.-]*://[A-Za-z0-9.-]+(:[0-9]{1,5})?/)?"
    rf"/?({_URI_PART}+/)*{_URI_PART}*(\?({_URI_PART}|[/:?])*)?(#({_URI_PART}|[/:?])*)?"
)
PATTERNS = {
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
    "byte": _BASE64,
    "base64": _BASE64,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "ipv4interface": rf"({_OCTET}\.){{3}}{_OCTET}/(3[0-2]|[12]?[0-9])",
}
CHECKED_AFTERWARDS = {"regex", "uri-template"}


def as_pattern(part: Schema, root: Schema) -> None:
    """Any other format, such as `path` or `password`, is only a label, as the standard has it."""
    if not isinstance(name := part.get("format"), str) or name in KNOWN | CHECKED_AFTERWARDS:
        return
    del part["format"]
    if name in NARROWER:
        part["format"] = NARROWER[name]
    elif name == "ipvanyaddress":
        also(part, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    elif name in PATTERNS:
        also(part, {"pattern": f"^{PATTERNS[name]}$"})
