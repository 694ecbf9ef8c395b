"""Reads a file of prompts as editors, spreadsheets and Windows save it."""

import gzip
import json
import re
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dllm_client._batch.tables import find_table
from dllm_client._errors import InvalidRequest

STANDARD_STREAM = "-"
ARRAY = re.compile(r'\s*\[\s*[{"]')  # and not a prompt such as "[INST] ..."
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab")


@dataclass(frozen=True)
class Line:
    number: int  # as an editor shows it; in a JSON array, the item's
    text: str
    kind: Literal["text", "json", "row"]  # a row's text is the JSON of its cells, by column


def read_lines(source: str | Path) -> list[Line]:
    """Those that are not blank."""
    name = "standard input" if source == STANDARD_STREAM else str(source)
    text, suffix = _read_text(source, name), Path(name.lower().removesuffix(".gz")).suffix
    try:
        lines = _split(text, suffix)
    except ValueError as error:
        raise InvalidRequest(f"{name}: {error}") from None
    if not lines:
        raise InvalidRequest(f"{name} holds no prompts")
    return lines


def _read_text(source: str | Path, name: str) -> str:
    """With plain line ends. Bytes that are not UTF-8 are kept, to fail their own lines only."""
    try:
        data = sys.stdin.buffer.read() if source == STANDARD_STREAM else Path(source).read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15")):
            raise InvalidRequest(f"{name} is a workbook, an archive or Parquet; save it as CSV")
        encoding = json.detect_encoding(data)
        text = data.decode(encoding, "surrogateescape" if "8" in encoding else "strict")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidRequest(f"{name} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InvalidRequest(f"can't read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{name} is not valid {error.encoding}: {error.reason}") from None
    # Not splitlines(), which also cuts at characters that a prompt may hold. Files that were
    # joined keep their byte-order marks, and old Windows tools end a file with Ctrl-Z.
    rows = re.split("\r*\n|\r", text.rstrip("\x1a"))
    return "\n".join(row.lstrip("\ufeff") for row in rows)


def _split(text: str, suffix: str) -> list[Line]:
    if not (opening := text.lstrip()[:1]):
        return []
    is_json = suffix in JSON_SUFFIXES or (
        opening == "{" and suffix not in (".txt", *TABLE_SUFFIXES)
    )
    if opening in "[{" and suffix not in (".txt", *TABLE_SUFFIXES):
        is_array = opening == "[" if suffix == ".json" else not is_json and ARRAY.match(text)
        items = _json_document(text, is_expected=bool(is_array))
        if items is not None:
            return [Line(n, _dumps(item), "json") for n, item in enumerate(items, 1)]
    if not is_json:
        is_table = suffix in TABLE_SUFFIXES or (suffix != ".txt" and re.match("sep=.\n", text))
        rows = find_table(text, is_expected=bool(is_table), only_tabs=suffix == ".txt")
        if rows is not None:
            return [Line(number, _dumps(cells), "row") for number, cells in rows]
    filled = [(number, row) for number, row in enumerate(text.split("\n"), 1) if row.strip()]
    return [Line(number, row, "json" if is_json else "text") for number, row in filled]


def _json_document(text: str, *, is_expected: bool) -> list[object] | None:
    """The items, if the whole text is an array, or one object that is spread over lines."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if is_expected:
            raise ValueError(f"it starts a JSON array, but is not valid JSON: {error}") from None
        return None
    return value if isinstance(value, list) else [value] if "\n" in text.strip() else None


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
