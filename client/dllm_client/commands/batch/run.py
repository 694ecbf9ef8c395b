"""Sends a file's lines, a few at a time, and writes their results in order."""

import asyncio
import hashlib
import json
import logging
import sys
import tempfile
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from itertools import islice, zip_longest

from dllm_client.commands.batch.lines import Line, Lines
from dllm_client.commands.batch.results import (
    FORMAT,
    Record,
    ResultFile,
    answer_fields,
    embedding_fields,
    encoded,
    is_late,
)
from dllm_client.commands.batch.tasks import Keys, Options, Task, line_fields, refuse_ambiguous_keys
from dllm_client.commands.target import Target
from dllm_client.commands.terminal import harmless, progress_bar
from dllm_client.protocol.errors import DllmError, InvalidRequest, Unavailable, stops_any_request
from dllm_client.protocol.requests import (
    EXPECTED_ADAPTER,
    EXPECTED_FINGERPRINT,
    Inputs,
    identify_inputs,
)
from dllm_client.protocol.results import Completion, join

logger = logging.getLogger(__name__)

RUN_AHEAD = 8  # times the concurrency: results that may wait behind a slow line
FULL_QUEUE_PAUSE_S = 0.5


class Batch:
    """Making one checks both files, so that a mistake shows before any weights load."""

    def __init__(self, lines: Lines, results: ResultFile, options: Options) -> None:
        self._lines, self._results, self._options = lines, results, options
        self._earlier = results.progress(map(self._digest, lines))
        self._model: Record = {}  # its name and its fingerprint, as each result has them
        self._adapters: dict[str, str] = {}  # their fingerprints, by name
        self._has_noted_model = False
        for line, record in zip_longest(lines, results.records()):
            if record is None or is_late(record):
                refuse_ambiguous_keys(line, options)

    def run(self, target: Target, concurrency: int) -> int:
        """Returns the number of lines that failed, in this run or the ones that it resumes."""
        kept = self._earlier.lines - self._earlier.late
        with progress_bar("prompts", len(self._lines), kept) as advance:
            failed = asyncio.run(self._run(target, concurrency, advance))
        earlier = f", {kept} of them from an earlier run" if kept else ""
        total = f"{len(self._lines)} results in {self._results.name}"
        print(f"{total}{earlier}; {failed} failed", file=sys.stderr)
        return failed

    async def _run(self, target: Target, concurrency: int, advance: Callable[[], None]) -> int:
        earlier, results = self._earlier, self._results
        failed = earlier.failed - earlier.late

        async def answer(lines: Iterable[Line], write: Callable[[Record], object]) -> None:
            nonlocal failed
            async with aclosing(self._records(target, lines, concurrency)) as records:
                async for record in records:
                    write(record)
                    failed += "error" in record
                    advance()

        try:
            await self._identify(target)
            if earlier.late or results.needs_mending:
                with tempfile.TemporaryFile() as again:
                    try:
                        await answer(self._late_lines(), lambda own: again.write(encoded(own)))
                    finally:
                        again.seek(0)
                        results.replace(self._with_retried(map(json.loads, again)))
            with results.appending() as write:
                await answer(islice(self._lines, earlier.lines, None), write)
            return failed
        finally:
            await target.close_async()

    async def _identify(self, target: Target) -> None:
        found = json.loads((await _send(target, identify_inputs())).text)
        name = f"{target.name} ({found['model']})" if target.name else found["model"]
        self._model = {"model": name, "fingerprint": found["fingerprint"]}
        self._keys = Keys(found["parameters"])
        for fingerprint, other in self._earlier.models.items():
            if fingerprint != found["fingerprint"]:
                raise InvalidRequest(
                    f"{self._results.name} holds the results of {other!r} (fingerprint "
                    f"{fingerprint}), and this is {name!r} ({found['fingerprint']}), with other "
                    "files or settings. Resume it on that model, or choose another --output"
                )
        self._adapters = found.get("adapters", {})
        for adapter, fingerprint in self._earlier.adapters.items():
            if fingerprint != self._adapters.get(adapter):
                raise InvalidRequest(
                    f"{self._results.name} holds the results of the adapter {adapter!r:.80} "
                    f"(fingerprint {fingerprint}), which {name!r} lacks or has in another version. "
                    "Resume it with that adapter, or choose another --output"
                )

    def _late_lines(self) -> Iterator[Line]:
        pairs = zip(self._results.records(), self._lines, strict=False)
        return (line for record, line in pairs if is_late(record))

    def _with_retried(self, retried: Iterator[Record]) -> Iterator[Record]:
        return (next(retried, own) if is_late(own) else own for own in self._results.records())

    async def _records(
        self, target: Target, lines: Iterable[Line], concurrency: int
    ) -> AsyncGenerator[Record]:
        slots, upcoming = asyncio.Semaphore(concurrency), iter(lines)
        window: deque[asyncio.Task[Record]] = deque()
        try:
            while True:
                for line in islice(upcoming, RUN_AHEAD * concurrency - len(window)):
                    window.append(asyncio.create_task(self._record(target, slots, line)))
                if not window:
                    return
                record = await window.popleft()
                if "error" in record:
                    print(harmless(f"line {record['line']}: {record['error']}"), file=sys.stderr)
                yield record
        finally:
            for task in window:
                task.cancel()
            await asyncio.gather(*window, return_exceptions=True)

    async def _record(self, target: Target, slots: asyncio.Semaphore, line: Line) -> Record:
        task = Task()
        try:
            task.read(line, self._options, self._keys)
            self._note_model(task.model)
            async with slots:
                answer = await self._answer(target, task)
            outcome = embedding_fields(answer) if task.embeds else answer_fields(answer)
        except DllmError as error:
            if stops_any_request(error):
                raise  # no fault of the line's: stop, so that the next run takes it up
            outcome = {"error": str(error)}
        head = {"format": FORMAT, "line": line.number, "request": self._digest(line)}
        extra = {"extra": task.extra} if task.extra else {}
        return head | self._model | self._adapter_of(task) | task.ids | outcome | extra

    async def _answer(self, target: Target, task: Task) -> Completion:
        # A server may load other weights meanwhile, and replicas may differ.
        expected = {EXPECTED_FINGERPRINT: self._model["fingerprint"]}
        if adapter := self._adapter_of(task):
            expected[EXPECTED_ADAPTER] = adapter["lora_fingerprint"]
        return await _send(target, task.inputs(self._options.parameters, expected))

    def _adapter_of(self, task: Task) -> Record:
        """One that the server lacked at the start has no fingerprint."""
        name = (self._options.parameters | task.parameters).get("lora_name")
        if not isinstance(name, str):
            return {}
        return {"lora_name": name, "lora_fingerprint": self._adapters.get(name)}

    def _note_model(self, named: str) -> None:
        if named not in ("", self._model["model"]) and not self._has_noted_model:
            self._has_noted_model = True
            logger.warning(
                "a body names the model %.80a, and %a answers", named, self._model["model"]
            )

    def _digest(self, line: Line) -> str:
        """Stored results hold it, so it must stay as it is."""
        options = self._options
        request = [line.number, line.text, options.to_prompt(""), options.parameters]
        if options.prompt_column:
            request.append({"prompt_column": options.prompt_column})
        if options.extra_keys:  # only the line's own, so that a run can go on with another key
            with suppress(InvalidRequest):
                request += sorted(options.extra_keys & line_fields(line).keys())
        return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]


async def _send(target: Target, inputs: Inputs) -> Completion:
    while True:
        try:
            return join([chunk async for chunk in target.send_async(inputs)])
        except Unavailable as error:
            if error.reason != "queue_full":
                raise
            await asyncio.sleep(FULL_QUEUE_PAUSE_S)
