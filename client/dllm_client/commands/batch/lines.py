"""A file of prompts as numbered lines, whatever its format."""

import json
import pickle
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Literal, NamedTuple

from dllm_client.commands.batch.documents import document_items
from dllm_client.commands.batch.source import PIECE, STANDARD_STREAM, from_start, plain_text
from dllm_client.commands.batch.tables import find_table
from dllm_client.protocol.errors import InvalidRequest

ARRAY = re.compile(r'\[\s*[{"]')  # and not a prompt such as "[INST] ..."
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab")


class Line(NamedTuple):
    number: int  # as an editor shows it; in a JSON array, the item's
    text: str
    kind: Literal["text", "json", "row"]  # a row's text is the JSON of its cells, by column


class Lines:
    """Kept in a temporary file, so that their number costs no memory. One loop at a time."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for line in lines:
            pickle.dump(tuple(line), self._file)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Line]:
        self._file.seek(0)
        return (Line(*pickle.load(self._file)) for _ in range(self._count))


def read_lines(source: str | Path) -> Lines:
    """Those that are not blank."""
    name = "standard input" if source == STANDARD_STREAM else str(source)
    with plain_text(source, name) as text:
        try:
            lines = _split(text, Path(name.lower().removesuffix(".gz")).suffix)
        except ValueError as error:
            raise InvalidRequest(f"{name}: {error}") from None
        except OSError as error:
            raise InvalidRequest(
                f"can't make a temporary copy of {name}: {error.strerror}"
            ) from None
    if not lines:
        raise InvalidRequest(f"{name} holds no prompts")
    return lines


def _split(text: IO[str], suffix: str) -> Lines:
    pieces = iter(partial(from_start(text).read, PIECE), "")
    opening = next(filter(None, map(str.lstrip, pieces)), "")
    may_be_json = opening.startswith(("[", "{")) and suffix not in (".txt", *TABLE_SUFFIXES)
    is_json = suffix in JSON_SUFFIXES or (may_be_json and opening[0] == "{")
    if may_be_json:
        try:
            items = enumerate(document_items(text), 1)
            return Lines(Line(number, _dumps(item), "json") for number, item in items)
        except ValueError as error:
            if opening[0] == "[" if suffix == ".json" else not is_json and ARRAY.match(opening):
                raise ValueError(
                    f"it starts a JSON array, but is not valid JSON: {error}"
                ) from None
    if opening and not is_json:
        names_delimiter = suffix != ".txt" and re.match("sep=.\n", from_start(text).read(6))
        is_table = suffix in TABLE_SUFFIXES or bool(names_delimiter)
        if rows := find_table(text, is_expected=is_table, only_tabs=suffix == ".txt"):
            return Lines(Line(number, _dumps(cells), "row") for number, cells in rows)
    return Lines(
        Line(number, row.removesuffix("\n"), "json" if is_json else "text")
        for number, row in enumerate(from_start(text), 1)
        if row.strip()
    )


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
