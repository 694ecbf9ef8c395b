"""Text to tokens and back. A user's text never becomes one of a chat's control tokens."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import tokenizers

from dllm_backend.errors import TooLong
from dllm_backend.thread_pool import stop_if_cancelled
from dllm_backend.tokenizer.chat_template import ChatTemplate, refuse_omissions
from dllm_backend.tokenizer.dialect import KNOWN_MARKERS, THOUGHT_MARKERS, Dialect
from dllm_backend.tools.markers import any_of
from dllm_client.protocol import limits

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback
# A byte-level vocabulary writes printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}

FIM_MARKERS = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
JOINER = "\u2060"  # invisible
# Encoding takes about 500 bytes per token, so a long text is first counted in pieces.
PIECE_CHARACTERS = 1 << 14
MAX_TOKENS_PER_CUT = 128  # that cutting a text in two can add to its count


class TokenBytes:
    """The bytes that each token adds to a text. They need not be whole characters.

    Ids beyond the tokenizer's range, which padded vocabularies have, add none.
    """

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
            is_spelled = BYTE_OF.keys() >= {*piece}  # added tokens may hold any character
            return bytes(map(BYTE_OF.__getitem__, piece)) if is_spelled else piece.encode()
        return self.lone_byte(token) or self.text_after(self._letter, token).encode()


def _too_long(limit: int) -> TooLong:
    return TooLong(f"the prompt has more than {limit} tokens, which is the most that fit")


class Tokenizer:
    """Safe on any thread: nothing here changes the underlying tokenizer's options."""

    def __init__(
        self, pretrained: Any, chat_template: str | None = None, headers: Mapping[str, str] = {}
    ) -> None:
        """`pretrained` is transformers' tokenizer, and `headers` are a Family's."""
        self.pretrained = pretrained
        self.template = ChatTemplate(pretrained, chat_template)
        self._backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.token_bytes = TokenBytes(self._backend)
        self.added: dict[int, tokenizers.AddedToken] = self._backend.get_added_tokens_decoder()
        self._special = {t.content: index for index, t in self.added.items() if t.special}
        self.special_ids = frozenset(self._special.values())
        self.headers = {self._special[m]: text for m, text in headers.items() if m in self._special}
        self.added_ids = {token.content: index for index, token in self.added.items()}
        self.dialect = Dialect(self.template, self.added_ids)
        self._lists_tools = self.template.mentions("tools")
        # Markers are the special tokens, and ordinary ones that give a chat its structure.
        ordinary = {*KNOWN_MARKERS, *FIM_MARKERS} & self.added_ids.keys() - self._special.keys()
        self._marker_ids = [self.added_ids[marker] for marker in (*self._special, *ordinary)]
        self._specials, self._ordinary = any_of(self._special), any_of(ordinary)
        self._markers = any_of([*self._special, *ordinary])
        self._unthinking = any_of([*self._special, *ordinary - THOUGHT_MARKERS])
        self._plain_markers = any_of({*self.dialect.syntax.all_markers()} - self.added_ids.keys())

    def prepare(self) -> None:
        """Does now what would hold the GIL for a second when a message first spells a marker."""
        self._guarded.encode("")

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int = limits.TOKENIZED
    ) -> list[int]:
        """Raises TooLong if the text is long, and sure to have more than `limit` tokens."""
        return _encode(self._backend, text, add_special_tokens, limit)

    def encode_plain(self, text: str) -> list[int]:
        """Text that spells a special token stays text."""
        if not self._specials.search(text):
            return self.encode(text, add_special_tokens=False)
        return self._guarded.encode(self._guarded.with_aliases(text, self._ordinary))

    def encode_inert(self, text: str) -> list[int]:
        """Like `encode_plain`, but text that spells any other marker stays text too."""
        backend = self._guarded.backend if self._markers.search(text) else self._backend
        return _encode(backend, text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        """Ids beyond the tokenizer's range, which padded vocabularies have, give no text."""
        text: str = self._backend.decode(tokens, skip_special_tokens=False)
        return text

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def markers_in(self, text: str) -> Iterator[tuple[str, int]]:
        """The special tokens that the text spells, with their ids."""
        return ((marker, self._special[marker]) for marker in self._specials.findall(text))

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        options: Mapping[str, Any],
        limit: int = limits.TOKENIZED,
    ) -> list[int]:
        """Only the template can write markers, so a message can't forge a turn or a call.

        The assistant's own text keeps the markers of a thought. Without tools it keeps all markers
        that are not special tokens, since the caller may be reading calls from the text.
        """
        if isinstance(tools := options.get("tools"), list):
            options = {**options, "tools": list(map(self.dialect.shown, tools))}
        nonce = secrets.token_hex(8)
        hidden = []
        uses_tools = options.get("tools") or any(m.get("tool_calls") for m in messages)

        def hide(marker: re.Match[str]) -> str:
            hidden.append(marker[0])
            if len(hidden) > max(limit, PIECE_CHARACTERS):
                raise _too_long(limit)
            return f"\ue000{nonce}{len(hidden) - 1}\ue000"

        def guarded(value: Any, markers: re.Pattern[str] = self._markers) -> Any:
            stop_if_cancelled()
            if isinstance(value, dict):
                return {guarded(key): guarded(item) for key, item in value.items()}
            if isinstance(value, list):
                return [guarded(item) for item in value]
            if isinstance(value, str) and uses_tools:
                # The model could not tell these from the template's, unless they are spelled apart.
                value = self._plain_markers.sub(lambda m: f"<{JOINER}{m[0][1:]}", value)
            return markers.sub(hide, value) if isinstance(value, str) else value

        def render(messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
            adapted = self.dialect.syntax.adapt(messages, options) if uses_tools else messages
            return self.template.render(adapted, options)

        safe, safe_options = guarded(messages), guarded({**options})
        for message, own in zip(messages, safe, strict=True):
            if message.get("role") == "assistant" and "content" in message:
                own["content"] = guarded(
                    message["content"], self._unthinking if uses_tools else self._specials
                )
        text = render(safe, safe_options)
        refuse_omissions(render, messages, options, lists_tools=self._lists_tools)
        if not hidden:
            return self.encode(text, add_special_tokens=False, limit=limit)
        text = self._guarded.with_aliases(text, self._markers)
        text = re.sub(f"\ue000{nonce}(\\d+)\ue000", lambda number: hidden[int(number[1])], text)
        return self._guarded.encode(text, limit)

    @cached_property
    def _guarded(self) -> "_Guarded":
        return _Guarded(self.to_json(), {index: self.added[index] for index in self._marker_ids})


class _Guarded:
    """A copy of a tokenizer that knows its markers only by secret aliases.

    So a chat is encoded in one call. In pieces, SentencePiece would put a space before each.
    """

    def __init__(self, source: str, markers: Mapping[int, tokenizers.AddedToken]) -> None:
        self.backend = backend = tokenizers.Tokenizer.from_str(source)
        backend.add_special_tokens([t.content for t in markers.values() if not t.special])
        backend.encode_special_tokens = True
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"<{secret}{index}>" for index, token in markers.items()}
        alias = partial(tokenizers.AddedToken, normalized=False)
        pairs = zip(self._aliases.values(), markers.values(), strict=True)
        backend.add_tokens([alias(name, lstrip=t.lstrip, rstrip=t.rstrip) for name, t in pairs])
        alias_ids = map(backend.token_to_id, self._aliases.values())
        self._real_ids = dict(zip(alias_ids, markers, strict=True))

    def with_aliases(self, text: str, markers: re.Pattern[str]) -> str:
        return markers.sub(lambda marker: self._aliases[marker[0]], text)

    def encode(self, text: str, limit: int = limits.TOKENIZED) -> list[int]:
        return [self._real_ids.get(t, t) for t in _encode(self.backend, text, False, limit)]


def _encode(
    backend: tokenizers.Tokenizer,
    text: str,
    add_special_tokens: bool,
    limit: int = limits.TOKENIZED,
) -> list[int]:
    # The batch call releases the GIL, so a long prompt does not stall the running streams.
    if len(text) > PIECE_CHARACTERS and len(text.encode()) > limit:
        at_least = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            stop_if_cancelled()
            (piece,) = backend.encode_batch_fast([text[start : start + PIECE_CHARACTERS]])
            at_least += len(piece) - MAX_TOKENS_PER_CUT
            if at_least > limit:
                raise _too_long(limit)
    stop_if_cancelled()
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    tokens: list[int] = encoding.ids
    return tokens
