"""Tokens to text, a few at a time and in linear time, exactly as the tokenizer decodes them all."""

from abc import ABC, abstractmethod
from codecs import utf_8_decode
from collections.abc import Sequence
from copy import copy

from dllm_backend.tokenizer.tokenizer import TokenBytes

REPLACEMENT = "\ufffd"


class Detokenizer(ABC):
    """Its state is a few immutable values, so a shallow copy continues independently."""

    doubtful = 0  # characters at the end of the text that a later token may take back

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._incomplete = b""  # the first bytes of a character

    @staticmethod
    def after(prompt: Sequence[int], token_bytes: TokenBytes) -> "Detokenizer":
        detokenizer = (ByteLevel if token_bytes.is_byte_level else Pieces)(token_bytes)
        detokenizer._read_prompt(prompt)
        return detokenizer

    @abstractmethod
    def push(self, tokens: Sequence[int]) -> tuple[int, str]:
        """How many doubtful characters to take back, and the text to add then."""

    @abstractmethod
    def finish(self) -> tuple[int, str]:
        """The same, for the end of the answer."""

    def start_of(self, token: int | None) -> int:
        """Where the next token's text would start, counted from the end of the text so far.

        A token that continues a character starts where that does. None is the answer's end.
        """
        if not self._incomplete:
            return 0
        first = b"" if token is None else self._token_bytes.bytes_of(token)[:1]
        if first and len((self._incomplete + first).decode(errors="replace")) == 1:
            return 0
        taken_back, text = copy(self).finish()
        return len(text) - taken_back

    @abstractmethod
    def _read_prompt(self, prompt: Sequence[int]) -> None: ...


class ByteLevel(Detokenizer):
    """Tokens are bytes, and each invalid sequence becomes one U+FFFD."""

    _is_from_prompt = False  # the incomplete bytes came with the prompt, which shows their U+FFFD

    def push(self, tokens: Sequence[int]) -> tuple[int, str]:
        data = self._incomplete + b"".join(map(self._token_bytes.bytes_of, tokens))
        text, used = utf_8_decode(data, "replace", False)
        self._incomplete = data[used:]
        if self._is_from_prompt and text:
            self._is_from_prompt = False
            text = text.removeprefix(REPLACEMENT)
        return 0, text

    def finish(self) -> tuple[int, str]:
        rest, self._incomplete = self._incomplete.decode(errors="replace"), b""
        return 0, rest[self._is_from_prompt :]

    def _read_prompt(self, prompt: Sequence[int]) -> None:
        self.push(prompt[-3:])  # no incomplete character is longer
        self._is_from_prompt = bool(self._incomplete)


class Pieces(Detokenizer):
    """SentencePiece and WordPiece, where a token's text depends on the one before it.

    Byte tokens in a row are decoded together. If the run is not valid UTF-8, all of its bytes
    become U+FFFD, so its characters are doubtful until it ends.
    """

    def __init__(self, token_bytes: TokenBytes) -> None:
        super().__init__(token_bytes)
        self._previous: int | None = None
        self._run = 0  # the answer's byte tokens in a row, that are not yet final text
        self._is_invalid = False

    def push(self, tokens: Sequence[int]) -> tuple[int, str]:
        taken_back, text = 0, ""
        for token in filter(self._token_bytes.has, tokens):
            if byte := self._token_bytes.lone_byte(token):
                back, new = self._push_byte(token, byte)
            else:
                back, new = self.finish()
                new += self._token_bytes.text_after(self._previous, token)
            self._previous = token
            taken_back += max(0, back - len(text))
            text = text[: max(0, len(text) - back)] + new if back else text + new
        return taken_back, text

    def finish(self) -> tuple[int, str]:
        change = self._replace_run() if self._incomplete else (0, "")
        self._run, self.doubtful, self._is_invalid = 0, 0, False
        return change

    def _push_byte(self, token: int, byte: bytes) -> tuple[int, str]:
        self._run += 1
        if self._is_invalid:
            return self._replace_run()
        data = self._incomplete + byte
        try:
            text, used = utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            return self._replace_run()
        if text and self._previous is None:
            text = self._token_bytes.text_after(None, token)  # it may be the space that is dropped
        self._incomplete = data[used:]
        self.doubtful += len(text)
        return 0, text

    def _replace_run(self) -> tuple[int, str]:
        change = self.doubtful, REPLACEMENT * self._run
        self._run, self.doubtful, self._incomplete, self._is_invalid = 0, 0, b"", True
        return change

    def _read_prompt(self, prompt: Sequence[int]) -> None:
        token_bytes = self._token_bytes
        tail = []
        for token in filter(token_bytes.has, reversed(prompt)):
            tail.append(token)
            if not token_bytes.lone_byte(token):
                break
        self.push(tail[::-1])
        self._run = self.doubtful = 0
