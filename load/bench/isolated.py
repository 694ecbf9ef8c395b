"""Runs a system in a process of its own. Sharing one, their OpenMP teams would slow each other."""

import contextlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from load.bench.workload import Answer
from load.faults import without_faults

_system: list[Any] = []  # in the child


class Isolated:
    def __init__(
        self, stack: contextlib.ExitStack, make: Callable[..., Any], *arguments: object
    ) -> None:
        self._child = stack.enter_context(
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        )
        self._child.submit(without_faults, _make, make, *arguments).result()

    def run(self, prompts: list[list[int]], length: int) -> list[Answer]:
        answers: list[Answer] = self.call("run", prompts, length)
        return answers

    def call(self, method: str, *arguments: object) -> Any:
        return self._child.submit(without_faults, _call, method, *arguments).result()


def _make(make: Callable[..., Any], *arguments: object) -> None:
    _system.append(make(*arguments))


def _call(method: str, *arguments: object) -> Any:
    return getattr(_system[0], method)(*arguments)
