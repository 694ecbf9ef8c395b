"""What every system is asked, and what is noted about each answer."""

import itertools
import random
import statistics
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

from load.checkpoints import BENCH


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    prompt: int
    answer: int

    def prompts(self, round_index: int, vocab: int = BENCH.vocab) -> list[list[int]]:
        """Every system gets the same prompts, and every round new ones, so no cache helps."""
        rng = random.Random(f"{self.name} {round_index}")
        return [rng.choices(range(5, vocab), k=self.prompt) for _ in range(self.requests)]


ONE, EIGHT, MANY = (Workload(f"{count} at once", count, 32, 64) for count in (1, 8, 32))
LONG_PROMPT = Workload("512-token prompt", 1, 512, 4)
LONG_CONTEXT = Workload("960-token context", 1, 896, 64)
CROWD = Workload("80 at once", 80, 32, 64)


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of each block, from the run's start
    passes: int = 0  # 0 where the system doesn't say

    def note(self, tokens: Iterable[int], started: float) -> None:
        self.tokens += tokens
        self.times.append(time.perf_counter() - started)


class System(Protocol):
    def run(self, prompts: list[list[int]], length: int) -> list[Answer]: ...


class Streaming:
    """A system that gets its requests side by side, with one thread per request."""

    def stream(self, prompt: list[int], length: int) -> Iterator[tuple[list[int], int]]:
        """Yields each block's tokens, with the passes so far."""
        raise NotImplementedError

    def run(self, prompts: list[list[int]], length: int) -> list[Answer]:
        started = time.perf_counter()

        def follow(prompt: list[int]) -> Answer:
            answer = Answer()
            for tokens, passes in self.stream(prompt, length):
                answer.note(tokens, started)
                answer.passes = passes
            return answer

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(follow, prompts))


def figures(answers: list[Answer]) -> dict[str, float]:
    tokens = sum(len(a.tokens) for a in answers)
    passes = sum(a.passes for a in answers)
    gaps = [later - sooner for a in answers for sooner, later in itertools.pairwise(a.times)]
    return {
        "tokens_per_s": tokens / max(answer.times[-1] for answer in answers),
        "first_token_s": statistics.median(answer.times[0] for answer in answers),
        **({"between_blocks_s": statistics.median(gaps)} if gaps else {}),
        **({"tokens_per_pass": tokens / passes} if passes else {}),
    }
