"""The bytes that each token adds to a text. They need not be whole characters."""

import json
import re
from collections.abc import Callable
from functools import lru_cache

import tokenizers

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback
# A byte-level vocabulary writes printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


class TokenBytes:
    """Ids beyond the tokenizer's range, which padded vocabularies have, are spelled as nothing."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": None}
        steps = {step["type"] for step in decoder.get("decoders", [decoder])}
        self.is_byte_level = "ByteLevel" in steps
        self._has_byte_tokens = "ByteFallback" in steps
        self._letter = backend.token_to_id("a") or 0  # any token will do as the one before
        self.bytes_of: Callable[[int], bytes] = lru_cache(None)(self._bytes_of)

    def has(self, token: int) -> bool:
        return self._backend.id_to_token(token) is not None

    def lone_byte(self, token: int) -> bytes | None:
        """For a token of SentencePiece's byte fallback."""
        piece = self._backend.id_to_token(token) if self._has_byte_tokens else None
        match = BYTE_TOKEN.fullmatch(piece or "")
        return bytes.fromhex(match[1]) if match else None

    def text_after(self, previous: int | None, token: int) -> str:
        """Decoders put spaces between tokens, and drop one at the start of a text."""
        before = [] if previous is None else [previous]
        start = len(self._backend.decode(before, skip_special_tokens=False))
        text: str = self._backend.decode([*before, token], skip_special_tokens=False)
        return text[start:]

    def _bytes_of(self, token: int) -> bytes:
        """As it stands in the middle of a text."""
        piece: str | None = self._backend.id_to_token(token)
        if piece is None:
            return b""
        if self.is_byte_level:
            # Added tokens may hold any character.
            return (
                bytes(map(BYTE_OF.__getitem__, piece))
                if BYTE_OF.keys() >= {*piece}
                else piece.encode()
            )
        return self.lone_byte(token) or self.text_after(self._letter, token).encode()
