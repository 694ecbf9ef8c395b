"""CSV and TSV. The header, which has a `prompt` column, shows which delimiter is in use."""

import contextlib
import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import IO, Any

from dllm_client.commands.batch.source import from_start

logger = logging.getLogger(__name__)

PROMPT_COLUMNS = ("prompt", "text_input", "messages")
# One column has no delimiter, so a spreadsheet need not have quoted the commas in its cells.
NO_DELIMITER = "\0"
DELIMITERS = (NO_DELIMITER, ",", ";", "\t", "|")
MAX_TITLE_ROWS = 20
QUOTING = 'Save it as CSV, with such a cell in quotes and each mark inside it written ""'

Record = tuple[int, list[str]]  # with its first line's number
Row = tuple[int, dict[str, str] | list[str]]  # a list is a row that is wider than the header


def find_table(text: IO[str], *, is_expected: bool, only_tabs: bool) -> Iterator[Row] | None:
    """None for a text that is no table. Only an expected one may have a title above its header."""
    csv.field_size_limit(1 << 30)
    lines = [line.removesuffix("\n") for line in islice(from_start(text), MAX_TITLE_ROWS)]
    filled = [number for number, line in enumerate(lines) if line.strip(' ,;\t"')]
    for number in filled if is_expected else filled[:1]:
        headers = {own: _header(lines[number], own) for own in ("\t" if only_tabs else DELIMITERS)}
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
        return _rows(_records(text, number + 2, delimiter, len(header), is_spaced), _names(header))
    if is_expected:
        first = next(filter(None, map(str.strip, from_start(text))))
        raise ValueError(
            f"no column is headed prompt; the first line is {first!r:.100}. "
            "Give that name to the column of prompts, or for a prompt a line, end the name in .txt"
        )
    return None


def _header(line: str, delimiter: str) -> list[str]:
    """Empty if the line is none."""
    with contextlib.suppress(csv.Error):
        cells = [cell.strip() for cell in next(_reader([line], delimiter))]
        if any(cell.lower() in PROMPT_COLUMNS for cell in cells):
            return cells
    return []


def _names(header: list[str]) -> list[str]:
    ours = (*PROMPT_COLUMNS, "id")
    names = [cell.lower() if cell.lower() in ours else cell for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(f"{count} columns are headed {name!r:.80}")
    return names


def _records(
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
            for number, cells in _quoted(body(), first, delimiter, is_spaced):
                if any("\n" in cell for cell in cells):
                    raise ValueError(
                        f"line {number} could be a row, or start a quoted cell. {QUOTING}"
                    )
        except _BadQuotes:
            return bare()
    return _quoted(body(), first, delimiter, is_spaced)


class _BadQuotes(ValueError):
    pass


def _quoted(lines: Iterable[str], first: int, delimiter: str, is_spaced: bool) -> Iterator[Record]:
    reader, number = _reader(lines, delimiter, is_spaced), first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error:
        raise _BadQuotes(
            f"line {number} has a quotation mark that opens a cell and does not end it. {QUOTING}"
        ) from None


def _rows(records: Iterable[Record], names: list[str]) -> Iterator[Row]:
    for number, cells in records:
        if any(map(str.strip, cells[len(names) :])):
            yield number, cells
        elif any(map(str.strip, cells)):
            pairs = enumerate(zip_longest(names, cells[: len(names)], fillvalue=""), 1)
            yield number, {k or f"column {n}": cell for n, (k, cell) in pairs if k or cell}


def _reader(lines: Iterable[str], delimiter: str, is_spaced: bool = True) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
