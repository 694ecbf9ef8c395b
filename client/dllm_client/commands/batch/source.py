"""The text of a file as editors, spreadsheets and Windows save it, a piece at a time."""

import codecs
import contextlib
import gzip
import json
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from dllm_client.protocol.errors import InvalidRequest

STANDARD_STREAM = "-"
PIECE = 1 << 16
# Not what splitlines() cuts at, which a prompt may hold. Joined files keep their byte-order marks.
LINE_END = re.compile("(\r*\n|\r)\ufeff*")


@contextlib.contextmanager
def plain_text(source: str | Path, name: str) -> Iterator[IO[str]]:
    """A copy with plain line ends. Bytes that are not UTF-8 are kept, to fail their own lines."""
    with tempfile.TemporaryFile("w+", -1, "utf-8", "\n", errors="surrogateescape") as copy:
        try:
            with _opened(source) as file:
                copy.writelines(_with_plain_line_ends(_decoded(file, name)))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InvalidRequest(f"{name} is a damaged gzip file: {error}") from None
        except OSError as error:
            raise InvalidRequest(f"can't read {name}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"{name} is not valid {error.encoding}: {error.reason}") from None
        yield copy


def from_start(text: IO[str]) -> IO[str]:
    text.seek(0)
    return text


@contextlib.contextmanager
def _opened(source: str | Path) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        is_piped = source == STANDARD_STREAM
        file: Any = sys.stdin.buffer if is_piped else stack.enter_context(Path(source).open("rb"))
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.open(file))
        yield file


def _decoded(file: IO[bytes], name: str) -> Iterator[str]:
    data = file.read(PIECE)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15")):
        raise InvalidRequest(f"{name} is a workbook, an archive or Parquet; save it as CSV")
    encoding = json.detect_encoding(data)
    errors = "surrogateescape" if "8" in encoding else "strict"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    while data:
        yield decoder.decode(data)
        data = file.read(PIECE)
    yield decoder.decode(b"", final=True)


def _with_plain_line_ends(pieces: Iterator[str]) -> Iterator[str]:
    held = next(pieces).lstrip("\ufeff")
    for piece in pieces:
        whole = held.rstrip("\r\n\ufeff\x1a")  # what the rest means depends on the next piece
        yield LINE_END.sub("\n", whole)
        held = held[len(whole) :] + piece
    yield LINE_END.sub("\n", held.rstrip("\x1a"))  # old Windows tools end a file with Ctrl-Z
