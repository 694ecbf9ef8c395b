"""The order in which waiting sequences start: by aged priority, then by the chosen policy."""

import contextlib
import random
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, islice
from operator import attrgetter

from dllm_backend.scheduler.kv_cache import Node, PrefixCache
from dllm_backend.scheduler.sequence import RequestState, Sequence

AGING_S = 5.0
WINDOW = 128  # looking up a prefix costs time, so only this many sequences are considered a step
TURN = 16  # of one request's sequences, this many stand in line at once

Policy = Callable[[list[Sequence], PrefixCache], list[Sequence]]
_queued_at = attrgetter("queued_at")


def aged_priority(priority: int, waited_s: float) -> int:
    """Lower is more urgent. The credit for waiting doubles, so it overtakes any other."""
    return priority - (1 << min(40, int(waited_s / AGING_S))) + 1


class Waiting:
    """The sequences that don't run. They are kept in order, so that no step sorts them all.

    A wide request's sequences join a few at a time, each few at the end of the line.
    """

    def __init__(self, policy: Policy, cache: PrefixCache) -> None:
        self._policy, self._cache = policy, cache
        self._queues: dict[int, list[Sequence]] = {}  # by priority: oldest first, never empty
        self._in_line: Counter[RequestState] = Counter()
        self._held_back: dict[RequestState, dict[Sequence, None]] = {}  # never empty

    def __bool__(self) -> bool:
        return bool(self._queues or self._held_back)

    def add_request(self, state: RequestState) -> None:
        for sequence in state.sequences[:TURN]:
            self.add(sequence)
        if others := state.sequences[TURN:]:
            self._held_back[state] = dict.fromkeys(others)

    def add(self, sequence: Sequence) -> None:
        insort(self._queues.setdefault(sequence.priority, []), sequence, key=_queued_at)
        self._in_line[sequence.owner] += 1

    def discard(self, sequence: Sequence) -> None:
        owner, queue = sequence.owner, self._queues.get(sequence.priority, [])
        if sequence in (held := self._held_back.get(owner, {})):
            del held[sequence]
            if not held:
                del self._held_back[owner]
            return
        first = bisect_left(queue, sequence.queued_at, key=_queued_at)
        end = bisect_right(queue, sequence.queued_at, key=_queued_at)
        with contextlib.suppress(ValueError):
            del queue[queue.index(sequence, first, end)]
            if not queue:
                del self._queues[sequence.priority]
            self._in_line[owner] -= 1
            if not self._in_line[owner]:
                del self._in_line[owner]

    def most_urgent(self, now: float) -> list[Sequence]:
        """The oldest of those with the best priority of their own, whatever others have waited."""
        self._refill(now)
        return self._queues[min(self._queues)][:WINDOW]

    def ranked(self, now: float) -> Iterator[Sequence]:
        """Sequences may be removed while this is read. One that is left may come again."""
        while True:
            self._refill(now)
            for sequence in self._by_level(now):
                yield sequence
                if sequence.owner in self._held_back and sequence.owner not in self._in_line:
                    break
            else:
                return

    def _refill(self, now: float) -> None:
        for owner in [owner for owner in self._held_back if owner not in self._in_line]:
            for sequence in list(islice(self._held_back[owner], TURN)):
                self.discard(sequence)
                sequence.queued_at = sequence.waiting_since = now
                self.add(sequence)

    def _by_level(self, now: float) -> Iterator[Sequence]:
        def urgency(sequence: Sequence) -> int:
            return aged_priority(sequence.priority, now - sequence.queued_at)

        # Within one priority the oldest is the most urgent, so each level is a slice of its queue.
        queues = [queue.copy() for queue in self._queues.values()]
        while queues := [queue for queue in queues if queue]:
            level, parts = min(urgency(queue[0]) for queue in queues), []
            for queue in queues:
                if end := bisect_right(queue, level, key=urgency):
                    parts.append(queue[:end])
                    del queue[:end]
            members = sorted(chain(*parts), key=_queued_at) if len(parts) > 1 else parts[0]
            yield from self._policy(members, self._cache)


def first_come(oldest_first: list[Sequence], cache: PrefixCache) -> list[Sequence]:
    return oldest_first


def longest_output(oldest_first: list[Sequence], cache: PrefixCache) -> list[Sequence]:
    return sorted(oldest_first, key=attrgetter("answer.tokens_left"), reverse=True)


def at_random(oldest_first: list[Sequence], cache: PrefixCache) -> list[Sequence]:
    return random.sample(oldest_first, min(WINDOW, len(oldest_first)))


def longest_prefix(oldest_first: list[Sequence], cache: PrefixCache) -> list[Sequence]:
    return sorted(_matched(oldest_first, cache), key=lambda sequence: -len(sequence.match))


def busiest_branch(oldest_first: list[Sequence], cache: PrefixCache) -> list[Sequence]:
    """Depth first through the tree, so that a branch is used up before it can be evicted."""
    order: list[Sequence] = []
    stack = [(_matched(oldest_first, cache), 0)]
    while stack:
        group, depth = stack.pop()
        if all(sequence.match[-1:] == group[0].match[-1:] for sequence in group):
            order += group
            continue
        branches: dict[Node | None, list[Sequence]] = defaultdict(list)
        for sequence in group:
            node = sequence.match[depth] if depth < len(sequence.match) else None
            branches[node].append(sequence)
        ending_here = branches.pop(None, [])
        visits = [*sorted(branches.values(), key=len, reverse=True), ending_here]
        stack += [(visit, depth + 1) for visit in reversed(visits) if visit]
    return order


def _matched(oldest_first: list[Sequence], cache: PrefixCache) -> list[Sequence]:
    window = oldest_first[:WINDOW]
    for sequence in window:
        cache.match(sequence.match, sequence.page_keys())
    return window


POLICIES: dict[str, Policy] = {
    "fcfs": first_come,
    "lpm": longest_prefix,
    "dfs-weight": busiest_branch,
    "lof": longest_output,
    "random": at_random,
}
