"""`dllm-triton generate --input FILE --output FILE`: a result a line, in order, resumable."""

import asyncio
import hashlib
import json
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dllm_client._batch_input import PROMPT_KEYS, Line, read_lines
from dllm_client._client import AsyncClient
from dllm_client._errors import DllmError, InvalidRequest, Unavailable
from dllm_client._results import Completion
from dllm_client._terminal import harmless
from dllm_client._wire import Prompt

FORMAT = 1
RUN_AHEAD = 8  # times the concurrency: results that may wait behind a slow line
OPTIONAL = ("reasoning", "tool_calls")  # written only where there is any
Record = dict[str, Any]


@dataclass(frozen=True)
class Batch:
    url: str
    to_prompt: Callable[[str], Prompt]
    parameters: dict[str, Any]
    concurrency: int

    def run(self, source: Path, target: Path) -> int:
        """Returns the number of lines that failed, in this run or the ones that it resumes."""
        lines = read_lines(source)
        try:
            done = self._resume(target, lines)
            with target.open("a", encoding="utf-8", newline="\n") as output:
                failed = asyncio.run(self._run(lines, len(done), output))
        except OSError as error:
            raise InvalidRequest(f"can't write {target}: {error.strerror}") from None
        failed += sum("error" in record for record in done)
        kept = f", {len(done)} of them from an earlier run" if done else ""
        print(f"{len(lines)} results in {target}{kept}; {failed} failed", file=sys.stderr)
        return failed

    def _resume(self, target: Path, lines: list[Line]) -> list[Record]:
        """The results so far. A last line that was cut short is dropped; nothing else is."""
        if not target.is_file():
            return []
        *rows, torn = target.read_bytes().split(b"\n")
        try:
            done = [json.loads(row) for row in rows]
            found = [(record["format"], record["request"]) for record in done]
        except (ValueError, KeyError, TypeError):
            found = None
        expected = [(FORMAT, self._digest(line)) for line in lines[: len(rows)]]
        opening = b'{"format": '
        if found != expected or not opening.startswith(torn[: len(opening)]):
            raise InvalidRequest(
                f"{target} does not hold results for this input with these options; "
                "remove it or choose another --output"
            )
        with target.open("r+b") as file:
            file.truncate(sum(len(row) + 1 for row in rows))
        return done

    async def _run(self, lines: list[Line], skipped: int, output: TextIO) -> int:
        console, failed = Console(stderr=True), 0
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        slots, upcoming = asyncio.Semaphore(self.concurrency), deque(lines[skipped:])
        window: deque[asyncio.Task[Record]] = deque()
        with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
            bar = progress.add_task("prompts", total=len(lines), completed=skipped)
            async with AsyncClient(self.url) as client:
                try:
                    while upcoming or window:
                        while upcoming and len(window) < RUN_AHEAD * self.concurrency:
                            work = self._answer(client, slots, upcoming.popleft())
                            window.append(asyncio.create_task(work))
                        record = await window.popleft()
                        output.write(_to_json(record) + "\n")
                        output.flush()
                        if "error" in record:
                            failed += 1
                            report = harmless(f"line {record['line']}: {record['error']}")
                            console.out(report, highlight=False)
                        progress.advance(bar)
                finally:
                    for task in window:
                        task.cancel()
                    await asyncio.gather(*window, return_exceptions=True)
        return failed

    async def _answer(self, client: AsyncClient, slots: asyncio.Semaphore, line: Line) -> Record:
        record: Record = {"format": FORMAT, "line": line.number, "request": self._digest(line)}
        try:
            fields = line.fields()
            if "id" in fields:
                record["id"] = fields.pop("id")
            (key,) = fields.keys() & PROMPT_KEYS
            prompt = self.to_prompt(fields.pop(key)) if key == "prompt" else fields.pop(key)
            async with slots:
                return record | _result(await _patiently(client, prompt, self.parameters | fields))
        except DllmError as error:
            if isinstance(error, Unavailable) and error.reason != "deadline":
                raise  # no fault of the line's: stop, so that the next run takes it up
            return record | {"error": str(error)}

    def _digest(self, line: Line) -> str:
        request = [line.number, line.text, self.to_prompt(""), self.parameters]
        return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]


async def _patiently(client: AsyncClient, prompt: Prompt, parameters: Record) -> Completion:
    while True:
        try:
            return await client.generate(prompt, **parameters)
        except Unavailable as error:
            if error.reason != "queue_full":
                raise
            await asyncio.sleep(0.5)


def _result(completion: Completion) -> Record:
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


def _to_json(record: Record) -> str:
    """Readable in any script, yet one line to every reader and harmless in a terminal."""
    text = json.dumps(record, ensure_ascii=False)
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
