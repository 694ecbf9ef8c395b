"""CSV and TSV. The header, which has a `prompt` column, shows which delimiter is in use."""

import contextlib
import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

logger = logging.getLogger(__name__)

PROMPT_COLUMNS = ("prompt", "text_input", "messages")
# One column has no delimiter, so a spreadsheet need not have quoted the commas in its cells.
NO_DELIMITER = "\0"
DELIMITERS = (NO_DELIMITER, ",", ";", "\t", "|")
MOST_TITLE_ROWS = 20
QUOTING = 'Save it as CSV, with such a cell in quotes and each mark inside it written ""'

Record = tuple[int, list[str]]  # with its first line's number
Row = tuple[int, dict[str, str] | list[str]]  # a list is a row that is wider than the header


def find_table(text: str, *, is_expected: bool, only_tabs: bool) -> list[Row] | None:
    """None for a text that is no table. Only an expected one may have a title above its header."""
    csv.field_size_limit(1 << 30)
    lines = text.split("\n", MOST_TITLE_ROWS)[:MOST_TITLE_ROWS]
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
        body = "".join(text.split("\n", number + 1)[number + 1 :])
        records = _records(body, number + 2, delimiter, len(header), is_spaced)
        return list(_rows(records, _names(header)))
    if is_expected:
        first, _, _ = text.strip().partition("\n")
        raise ValueError(
            f"no column is headed prompt; the first line is {first!r:.100}. "
            "Give that name to the column of prompts, or for a prompt a line, end the name in .txt"
        )
    return None


def _header(line: str, delimiter: str) -> list[str]:
    """Empty if the line is none."""
    with contextlib.suppress(csv.Error):
        cells = [cell.strip() for cell in next(_reader(line, delimiter))]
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


def _records(body: str, first: int, delimiter: str, width: int, is_spaced: bool) -> list[Record]:
    """Spreadsheets quote cells in TSV too. Scripts don't, and then a line is always a whole row."""
    lines = [(n, line.split("\t")) for n, line in enumerate(body.split("\n"), first) if line]
    may_be_bare = delimiter == "\t" and all(len(cells) == width for _, cells in lines)
    reader, records, number = _reader(body, delimiter, is_spaced), [], first
    try:
        for cells in reader:
            records.append((number, cells))
            number, start = first + reader.line_num, number
            if may_be_bare and number > start + 1:
                raise ValueError(f"line {start} could be a row, or start a quoted cell. {QUOTING}")
    except csv.Error:
        if may_be_bare:
            return lines
        raise ValueError(
            f"line {number} has a quotation mark that opens a cell and does not end it. {QUOTING}"
        ) from None
    return records


def _rows(records: list[Record], names: list[str]) -> Iterator[Row]:
    for number, cells in records:
        if any(map(str.strip, cells[len(names) :])):
            yield number, cells
        elif any(map(str.strip, cells)):
            pairs = enumerate(zip_longest(names, cells[: len(names)], fillvalue=""), 1)
            yield number, {k or f"column {n}": cell for n, (k, cell) in pairs if k or cell}


def _reader(text: str, delimiter: str, is_spaced: bool = True) -> Any:
    return csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
