"""Reads a file of prompts, JSON Lines or plain text, as editors and Windows save it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dllm_client._errors import InvalidRequest

PROMPT_KEYS = {"prompt": str, "text_input": str, "messages": list, "input_ids": list}


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    is_json: bool

    def fields(self) -> dict[str, Any]:
        """One of PROMPT_KEYS, perhaps an `id`, and sampling parameters."""
        if re.search("[\udc80-\udcff]", self.text):
            raise InvalidRequest("the line is not UTF-8; save the file as UTF-8 or UTF-16")
        try:
            value = json.loads(self.text) if self.is_json else self.text.strip()
        except (ValueError, RecursionError) as error:
            reason = str(error).replace("line 1 ", "")
            raise InvalidRequest(f"the line is not valid JSON: {reason}") from None
        fields = {"prompt": value} if isinstance(value, str) else value
        given = list(fields.keys() & PROMPT_KEYS) if isinstance(fields, dict) else []
        if len(given) != 1:
            raise InvalidRequest(f"the line needs exactly one of {', '.join(PROMPT_KEYS)}")
        if not isinstance(fields[given[0]], kind := PROMPT_KEYS[given[0]]):
            raise InvalidRequest(f"{given[0]} must be a {'text' if kind is str else 'list'}")
        return dict(fields)


def read_lines(path: Path) -> list[Line]:
    """The lines that are not blank, with the numbers that an editor shows."""
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)
        text = data.decode(encoding, "surrogateescape" if "8" in encoding else "strict")
    except OSError as error:
        raise InvalidRequest(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{path} is not valid {error.encoding}: {error.reason}") from None
    # Not splitlines(), which also cuts at characters that a prompt may hold. Files that were
    # joined keep their byte-order marks, and old Windows tools end a file with Ctrl-Z.
    rows = [row.lstrip("\ufeff") for row in re.split("\r*\n|\r", text.rstrip("\x1a"))]
    filled = [(number, row) for number, row in enumerate(rows, 1) if row.strip()]
    if not filled:
        raise InvalidRequest(f"{path} holds no prompts")
    suffix = path.suffix.lower()
    is_json = suffix in (".jsonl", ".ndjson", ".json")
    is_json |= suffix != ".txt" and filled[0][1].lstrip().startswith("{")
    return [Line(number, row, is_json) for number, row in filled]
