"""Reads a file of prompts as numbered lines: plain text, JSON Lines, a JSON array, CSV or TSV.

It takes files as editors, spreadsheets and Windows save them, and never holds a whole one.
"""

import codecs
import contextlib
import csv
import gzip
import json
import logging
import pickle
import re
import sys
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from dllm_client.protocol.errors import InvalidRequest

logger = logging.getLogger(__name__)

ARRAY = re.compile(r'\[\s*[{"]')  # and not a prompt such as "[INST] ..."
JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
TABLE_SUFFIXES = ".csv", ".tsv", ".tab"
OPENING_CHARACTERS = 1 << 16  # read to tell the format

STANDARD_STREAM = "-"
PIECE = 1 << 16
# Not what splitlines() cuts at, which a prompt may hold. Joined files keep their byte-order marks.
LINE_END = re.compile("(\r*\n|\r)\ufeff*")

SPACE = re.compile(r"[ \t\n]*")
MAX_CUT_CHARACTERS = 16  # of a literal, an escape or a number that a piece's end may have cut

PROMPT_COLUMNS = ("prompt", "text_input", "messages")
# One column has no delimiter, so a spreadsheet need not have quoted the commas in its cells.
NO_DELIMITER = "\0"
DELIMITERS = (NO_DELIMITER, ",", ";", "\t", "|")
MAX_TITLE_ROWS = 20
QUOTING = 'Save it as CSV, with such a cell in quotes and each mark inside it written ""'

Record = tuple[int, list[str]]  # with its first line's number
Row = tuple[int, dict[str, str] | list[str]]  # a list is a row that is wider than the header


class Line(NamedTuple):
    number: int  # as an editor shows it; in a JSON array, the item's
    text: str
    kind: Literal["text", "json", "row"]  # a row's text is the JSON of its cells, by column


class Lines:
    """Kept in a temporary file, so that their number costs no memory. One loop at a time."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = 0
        weakref.finalize(self, self._file.close)
        for line in lines:
            pickle.dump(tuple(line), self._file)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Line]:
        self._file.seek(0)
        return (Line(*pickle.load(self._file)) for _ in range(self._count))


def read_lines(source: str | Path, column: str | None = None) -> Lines:
    """The file's lines, items or rows, without the blank ones. `column` holds the prompts."""
    name = "standard input" if source == STANDARD_STREAM else str(source)
    with plain_text(source, name) as text:
        try:
            lines = _parse_lines(text, Path(name.lower().removesuffix(".gz")).suffix, column)
        except ValueError as error:
            raise InvalidRequest(f"{name}: {error}") from None
        except OSError as error:
            raise InvalidRequest(
                f"can't make a temporary copy of {name}: {error.strerror}"
            ) from None
    if not lines:
        raise InvalidRequest(f"{name} holds no prompts")
    return lines


def _parse_lines(text: IO[str], suffix: str, column: str | None) -> Lines:
    pieces = iter(partial(from_start(text).read, OPENING_CHARACTERS), "")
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
        if rows := find_table(text, column, is_expected=is_table, only_tabs=suffix == ".txt"):
            return Lines(Line(number, _dumps(cells), "row") for number, cells in rows)
        if column:
            raise ValueError(f"it is a prompt a line, with no column headed {column!r:.80}")
    return Lines(
        Line(number, row.removesuffix("\n"), "json" if is_json else "text")
        for number, row in enumerate(from_start(text), 1)
        if row.strip()
    )


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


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


def document_items(text: IO[str]) -> Iterator[object]:
    """Streams a JSON array's items, or gives the one multi-line object. Raises ValueError."""
    reader = _JsonReader(from_start(text))
    if not reader.take("["):
        item, written = reader.value()
        if "\n" not in written:
            raise ValueError("it is a line of JSON Lines")
        yield item
    elif not reader.take("]"):
        yield reader.value()[0]
        while reader.take(","):
            yield reader.value()[0]
        if not reader.take("]"):
            raise reader.error("Expecting ',' delimiter")
    if reader.peek():
        raise reader.error("Extra data")


class _JsonReader:
    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._decoder = json.JSONDecoder()
        self._held, self._at = "", 0
        self._line, self._column = 1, 1  # of what is held

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            self._at += len(SPACE.match(self._held, self._at)[0])  # type: ignore[index]
            if self._at < len(self._held) or not self._read_on():
                return self._held[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def value(self) -> tuple[object, str]:
        """The next value, and its source text."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._held, self._at)
            except RecursionError:
                raise self.error("Nested too deeply") from None
            except json.JSONDecodeError as fault:
                may_be_cut = fault.msg.startswith("Unterminated") or self._is_near_end(fault.pos)
                if not (may_be_cut and self._read_on()):
                    self._at = fault.pos
                    raise self.error(fault.msg) from None
            else:
                if not (self._is_near_end(end) and self._read_on()):
                    start, self._at = self._at, end
                    return value, self._held[start:end]

    def error(self, reason: str) -> ValueError:
        return ValueError("{}: line {} column {}".format(reason, *self._place()))

    def _is_near_end(self, index: int) -> bool:
        return index + MAX_CUT_CHARACTERS > len(self._held)

    def _read_on(self) -> bool:
        """At least doubles what is unread, so that a long value is not parsed too often."""
        if more := self._text.read(max(PIECE, len(self._held) - self._at)):
            self._line, self._column = self._place()
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

    def _place(self) -> tuple[int, int]:
        if breaks := self._held.count("\n", 0, self._at):
            return self._line + breaks, self._at - self._held.rindex("\n", 0, self._at)
        return self._line, self._column + self._at


def find_table(
    text: IO[str], column: str | None, *, is_expected: bool, only_tabs: bool
) -> Iterator[Row] | None:
    """The rows of a CSV or TSV text, or None. Only an expected table may have a title on top."""
    csv.field_size_limit(1 << 30)
    wanted = [column.lower()] if column else PROMPT_COLUMNS
    lines = [line.removesuffix("\n") for line in islice(from_start(text), MAX_TITLE_ROWS)]
    filled = [number for number, line in enumerate(lines) if line.strip(' ,;\t"')]
    for number in filled if is_expected else filled[:1]:
        tried = "\t" if only_tabs else DELIMITERS
        headers = {own: _table_header(lines[number], own, wanted) for own in tried}
        delimiter = max(headers, key=lambda own: len(headers[own]))
        if len(header := headers[delimiter]) <= only_tabs:
            continue
        # A header that was typed with spaces after its delimiters has rows that are too.
        is_spaced = f"{delimiter} " in re.sub('"[^"]*"', '""', lines[number])
        if not is_expected and is_spaced and any(" " in cell for cell in header):
            break  # a sentence
        titles = [lines[n] for n in filled if n < number and not lines[n].startswith("sep=")]
        if any(delimiter in title.strip(f"{delimiter} ") and title[0] != '"' for title in titles):
            break  # those are rows, and so is this
        if titles:
            logger.warning("the header is on line %d; what is above is not read", number + 1)
        records = _table_records(text, number + 2, delimiter, len(header), is_spaced)
        return _table_rows(records, _column_names(header))
    if is_expected:
        first = next(filter(None, map(str.strip, from_start(text))))
        raise ValueError(
            f"no column is headed {column or 'prompt'}; the first line is {first!r:.100}. Name the "
            "column of prompts in --prompt-column, or for a prompt a line, end the name in .txt"
        )
    return None


def _table_header(line: str, delimiter: str, wanted: Container[str]) -> list[str]:
    """The cells, or [] if none is a prompt column. That shows which delimiter is in use."""
    with contextlib.suppress(csv.Error):
        cells = [cell.strip() for cell in next(_csv_reader([line], delimiter))]
        if any(cell.lower() in wanted for cell in cells):
            return cells
    return []


def _column_names(header: list[str]) -> list[str]:
    ours = (*PROMPT_COLUMNS, "id")
    names = [cell.lower() if cell.lower() in ours else cell for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(f"{count} columns are headed {name!r:.80}")
    return names


def _table_records(
    text: IO[str], first: int, delimiter: str, width: int, is_spaced: bool
) -> Iterator[Record]:
    """Spreadsheets quote cells in TSV too. Scripts don't, and then a line is always a whole row."""

    def body() -> Iterator[str]:
        return islice(from_start(text), first - 1, None)

    def bare() -> Iterator[Record]:
        lines = enumerate((line.removesuffix("\n") for line in body()), first)
        return ((number, line.split("\t")) for number, line in lines if line)

    if delimiter == "\t" and all(len(cells) == width for _, cells in bare()):
        try:
            for number, cells in _quoted_records(body(), first, delimiter, is_spaced):
                if any("\n" in cell for cell in cells):
                    raise ValueError(
                        f"line {number} could be a row, or start a quoted cell. {QUOTING}"
                    )
        except _BadQuotes:
            return bare()
    return _quoted_records(body(), first, delimiter, is_spaced)


class _BadQuotes(ValueError):
    pass


def _quoted_records(
    lines: Iterable[str], first: int, delimiter: str, is_spaced: bool
) -> Iterator[Record]:
    reader = _csv_reader(lines, delimiter, is_spaced)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error:
        raise _BadQuotes(
            f"line {number} has a quotation mark that opens a cell and does not end it. {QUOTING}"
        ) from None


def _table_rows(records: Iterable[Record], names: list[str]) -> Iterator[Row]:
    for number, cells in records:
        if any(map(str.strip, cells[len(names) :])):
            yield number, cells
        elif any(map(str.strip, cells)):
            pairs = enumerate(zip_longest(names, cells[: len(names)], fillvalue=""), 1)
            yield number, {k or f"column {n}": cell for n, (k, cell) in pairs if k or cell}


def _csv_reader(lines: Iterable[str], delimiter: str, is_spaced: bool = True) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
