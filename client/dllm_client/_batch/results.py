"""The file of results: JSON Lines, which a later run can take up."""

import contextlib
import gzip
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dllm_client._batch.lines import STANDARD_STREAM
from dllm_client._errors import InvalidRequest
from dllm_client._results import Completion

FORMAT = 1
OPTIONAL = ("reasoning", "tool_calls")  # written only where there is any
Record = dict[str, Any]


class Results:
    def __init__(self, target: str) -> None:
        self._path = None if target == STANDARD_STREAM else Path(target)
        self._open: Any = gzip.open if target.lower().endswith(".gz") else open
        self._found = b""  # in the file
        self.name = target if self._path else "standard output"

    def read(self, digests: Iterator[str]) -> list[Record]:
        """The results so far, less a last line that was cut short. Refuses any other content."""
        if not self._path or not self._path.is_file():
            return []
        try:
            *rows, torn = self._content(self._path).split(b"\n")
            done = [json.loads(row) for row in rows]
            is_ours = all(
                (r["format"], r["request"]) == (FORMAT, next(digests, None)) for r in done
            )
            opening = b'{"format": '
            if is_ours and opening.startswith(torn[: len(opening)]):
                return done
        except (ValueError, KeyError, TypeError, zlib.error):
            pass
        raise InvalidRequest(
            f"{self._path} does not hold results for this input with these options; "
            "remove it or choose another --output"
        )

    def replace(self, records: list[Record]) -> None:
        """All at once, so that no interruption loses a result."""
        content = b"".join(map(_encoded, records))
        if not self._path or content == self._found:
            return
        path = self._path.resolve()
        with self._writing(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with self._open(draft := Path(folder, path.name), "wb") as file:
                file.write(content)
            shutil.copymode(path, draft)
            draft.replace(path)

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Record], None]]:
        with self._writing(), contextlib.ExitStack() as stack:
            file = stack.enter_context(self._open(self._path, "ab")) if self._path else None

            def write(record: Record) -> None:
                if not file and sys.stdout.isatty():
                    print(_encoded(record).decode(), end="")  # which goes above the progress bar
                else:
                    (file or sys.stdout.buffer).write(_encoded(record))
                    (file or sys.stdout.buffer).flush()

            yield write

    def _content(self, path: Path) -> bytes:
        with self._writing():
            data = self._found = path.read_bytes()
        if self._open is open or not data.startswith(b"\x1f"):
            if data:
                self._open = open  # the first release wrote plain text under any name
            return data
        parts = []
        while data:  # the last member may lack its end
            parts.append((member := zlib.decompressobj(wbits=31)).decompress(data))
            data = member.unused_data
        return b"".join(parts)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise InvalidRequest(f"can't write {self.name}: {error.strerror}") from None


def is_late(record: Record) -> bool:
    return str(record.get("error")).startswith("deadline:")


def answer_fields(completion: Completion) -> Record:
    record: Record = {
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "num_input_tokens": completion.num_input_tokens,
        "num_output_tokens": len(completion.token_ids),
    }
    record |= {name: value for name in OPTIONAL if (value := getattr(completion, name))}
    if scores := completion.prompt_logprobs:
        record["prompt_logprobs"] = [entry and asdict(entry) for entry in scores]
    if len(completion.samples) > 1 or completion.logprobs:
        record["samples"] = [
            {k: v for k, v in asdict(sample).items() if v or k not in (*OPTIONAL, "stop_string")}
            for sample in completion.samples
        ]
    return record


def _encoded(record: Record) -> bytes:
    """Readable in any script, yet one line to every reader and harmless in a terminal."""
    text = json.dumps(record, ensure_ascii=False)
    return ("".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text) + "\n").encode()
