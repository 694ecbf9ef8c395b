"""The file of results: JSON Lines, which a later run can take up."""

import contextlib
import fcntl
import gzip
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from dllm_client.commands.batch.lines import PIECE, STANDARD_STREAM
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.results import Completion

FORMAT = 1
OPENING = b'{"format": '
OPTIONAL = ("reasoning", "tool_calls")  # written only where there is any
Record = dict[str, Any]


@dataclass
class Progress:
    """What earlier runs have left in the file."""

    lines: int = 0
    failed: int = 0
    late: int = 0  # failed lines that missed their deadline, and are tried again
    models: dict[str, str] = field(default_factory=dict)  # names by fingerprint
    adapters: dict[str, str] = field(default_factory=dict)  # fingerprints by name


class ResultFile:
    def __init__(self, target: str) -> None:
        self._path = None if target == STANDARD_STREAM else Path(target)
        self._open: Any = gzip.open if target.lower().endswith(".gz") else open
        self.name = target if self._path else "standard output"
        self.needs_mending = False  # the file's end was cut short; `records` sets this

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For a whole run. The system lets go of the lock of a run that is killed."""
        with contextlib.ExitStack() as stack:
            if self._path and (self._path.is_file() or not self._path.exists()):
                # A file of its own, since `replace` swaps the results' file for another.
                own = self._path.resolve()
                path = own.with_name(f".{own.name}.lock")
                with self._writing():
                    if not _try_lock(stack.enter_context(path.open("ab"))):
                        raise InvalidRequest(
                            f"another run is writing {self.name}; wait, or choose another --output"
                        )
                stack.callback(path.unlink, missing_ok=True)
            yield

    def progress(self, digests: Iterator[str]) -> Progress:
        """Refuses a file that holds anything but results for the lines with these digests."""
        progress = Progress()
        try:
            for record in self.records():
                if (record["format"], record["request"]) != (FORMAT, next(digests, None)):
                    raise ValueError("it is another line's result")
                progress.lines += 1
                progress.failed += "error" in record
                progress.late += is_late(record)
                if "fingerprint" in record:  # which release 0.1 did not write
                    progress.models[record["fingerprint"]] = record["model"]
                if record.get("lora_fingerprint"):
                    progress.adapters[record["lora_name"]] = record["lora_fingerprint"]
        except (ValueError, KeyError, TypeError, zlib.error):
            raise InvalidRequest(
                f"{self._path} does not hold results for this input with these options; "
                "remove it or choose another --output"
            ) from None
        return progress

    def records(self) -> Iterator[Record]:
        """Those in the file, less a last line that was cut short."""
        if not self._path or not self._path.is_file():
            return
        torn = bytearray()
        with self._writing(), self._path.open("rb") as file:
            for piece in self._content(file):
                torn += piece
                if b"\n" in piece:
                    *rows, torn = torn.split(b"\n")
                    yield from map(json.loads, rows)
        if not OPENING.startswith(torn[: len(OPENING)]):
            raise ValueError("the last line is no result")
        self.needs_mending |= bool(torn)

    def replace(self, records: Iterable[Record]) -> None:
        """All at once, so that no interruption loses a result."""
        assert self._path
        path = self._path.resolve()
        with self._writing(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with self._open(draft := Path(folder, path.name), "wb") as file:
                file.writelines(map(encoded, records))
            shutil.copymode(path, draft)
            draft.replace(path)

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Record], None]]:
        with self._writing(), contextlib.ExitStack() as stack:
            file = stack.enter_context(self._open(self._path, "ab")) if self._path else None

            def write(record: Record) -> None:
                if not file and sys.stdout.isatty():
                    print(encoded(record).decode(), end="")  # which goes above the progress bar
                else:
                    (file or sys.stdout.buffer).write(encoded(record))
                    (file or sys.stdout.buffer).flush()

            yield write

    def _content(self, file: IO[bytes]) -> Iterator[bytes]:
        first = file.read(1)
        file.seek(0)
        pieces = iter(partial(file.read, PIECE), b"")
        if first and first != b"\x1f":
            self._open = open  # the first release wrote plain text under any name
        if self._open is open:
            yield from pieces
            return
        member = None  # `gzip` would refuse a last one that lacks its end
        for data in pieces:
            while data:
                member = member if member and not member.eof else zlib.decompressobj(wbits=31)
                yield member.decompress(data)
                data = member.unused_data
        self.needs_mending |= bool(member and not member.eof)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise InvalidRequest(f"can't write {self.name}: {error.strerror}") from None


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(file.fileno()).st_nlink > 0  # or its last holder has removed it just now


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


def embedding_fields(completion: Completion) -> Record:
    vectors = [json.loads(sample.text) for sample in completion.samples]
    return {"embeddings": vectors, "num_input_tokens": completion.num_input_tokens}


def encoded(record: Record) -> bytes:
    """Readable in any script, yet one line to every reader and harmless in a terminal."""
    text = json.dumps(record, ensure_ascii=False)
    if not text.isprintable():
        text = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
    return f"{text}\n".encode()
