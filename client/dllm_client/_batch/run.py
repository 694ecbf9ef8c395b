"""Sends a file's lines, a few at a time, and writes their results in order."""

import asyncio
import hashlib
import json
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from itertools import islice
from typing import Any

from dllm_client._batch.lines import Line
from dllm_client._batch.own_keys import OwnKeys
from dllm_client._batch.results import FORMAT, Record, Results, answer_fields, is_late
from dllm_client._batch.tasks import Task
from dllm_client._errors import DllmError, InvalidRequest, Unavailable
from dllm_client._progress import progress_bar
from dllm_client._results import Completion, join
from dllm_client._target import Target
from dllm_client._terminal import harmless
from dllm_client._wire import Prompt, own_inputs

RUN_AHEAD = 8  # times the concurrency: results that may wait behind a slow line
FULL_QUEUE_PAUSE_S = 0.5


class Batch:
    """Making one checks the output file, so that a mistake shows before any weights load."""

    def __init__(
        self,
        lines: list[Line],
        output: str,
        to_prompt: Callable[[str], Prompt],
        parameters: dict[str, Any],
    ) -> None:
        self._lines, self._to_prompt, self._parameters = lines, to_prompt, parameters
        self._results, self._own_keys = Results(output), OwnKeys()
        self._earlier = self._results.read(map(self._digest, lines))

    def run(self, target: Target, concurrency: int) -> int:
        """Returns the number of lines that failed, in this run or the ones that it resumes."""
        kept = sum(not is_late(record) for record in self._earlier)
        with progress_bar("prompts", len(self._lines), kept) as advance:
            failed = asyncio.run(self._run(target, concurrency, advance))
        earlier = f", {kept} of them from an earlier run" if kept else ""
        total = f"{len(self._lines)} results in {self._results.name}"
        print(f"{total}{earlier}; {failed} failed", file=sys.stderr)
        return failed

    async def _run(self, target: Target, concurrency: int, advance: Callable[[], None]) -> int:
        earlier = self._earlier
        late = [index for index, record in enumerate(earlier) if is_late(record)]
        try:
            try:
                again, places = [self._lines[index] for index in late], iter(late)
                async with aclosing(self._records(target, again, concurrency)) as records:
                    async for record in records:
                        earlier[next(places)] = record
                        advance()
            finally:
                self._results.replace(earlier)
            failed, rest = sum("error" in r for r in earlier), self._lines[len(earlier) :]
            with self._results.appending() as write:
                async with aclosing(self._records(target, rest, concurrency)) as records:
                    async for record in records:
                        write(record)
                        failed += "error" in record
                        advance()
            return failed
        finally:
            await target.close_async()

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
            task.read(line, self._to_prompt)
            async with slots:
                outcome = answer_fields(await self._answer(target, task))
        except DllmError as error:
            if isinstance(error, Unavailable) and error.reason != "deadline":
                raise  # no fault of the line's: stop, so that the next run takes it up
            outcome = {"error": str(error)}
        head = {"format": FORMAT, "line": line.number, "request": self._digest(line)}
        return head | task.ids | outcome | ({"extra": task.extra} if task.extra else {})

    async def _answer(self, target: Target, task: Task) -> Completion:
        while True:
            self._own_keys.set_aside(task)
            inputs = own_inputs(task.prompt, self._parameters | task.parameters | task.unsorted)
            try:
                return join([chunk async for chunk in target.send_async(inputs)])
            except InvalidRequest as error:
                if not self._own_keys.learn(task, error):
                    raise
            except Unavailable as error:
                if error.reason != "queue_full":
                    raise
                await asyncio.sleep(FULL_QUEUE_PAUSE_S)

    def _digest(self, line: Line) -> str:
        request = [line.number, line.text, self._to_prompt(""), self._parameters]
        return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]
