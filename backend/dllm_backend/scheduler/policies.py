"""The order in which waiting sequences start: by aged priority, then by the chosen policy."""

import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import attrgetter

from dllm_backend.scheduler.prefix_cache import Node, PrefixCache
from dllm_backend.scheduler.sequence import Sequence

AGEING_S = 5.0
WINDOW = 128  # looking up a prefix costs time, so only this many sequences are considered a step

Policy = Callable[[list[Sequence], PrefixCache], list[Sequence]]


def aged_priority(sequence: Sequence, now: float) -> int:
    """Lower is more urgent. A request's credit doubles as it ages, so it overtakes any other."""
    return sequence.priority - (1 << min(40, int((now - sequence.arrival) / AGEING_S))) + 1


def ranked(
    waiting: Iterable[Sequence], policy: Policy, cache: PrefixCache, now: float
) -> Iterator[Sequence]:
    def urgency(sequence: Sequence) -> int:
        return aged_priority(sequence, now)

    # Within one priority the oldest is the most urgent, so each level is a slice of its queue.
    ordered = sorted(waiting, key=attrgetter("arrival"))
    ordered.sort(key=attrgetter("priority"))
    queues = [list(queue) for _, queue in groupby(ordered, attrgetter("priority"))]
    while queues := [queue for queue in queues if queue]:
        level, members = min(urgency(queue[0]) for queue in queues), []
        for queue in queues:
            end = bisect_right(queue, level, key=urgency)
            members += queue[:end]
            del queue[:end]
        yield from policy(sorted(members, key=attrgetter("arrival")), cache)


def first_come(oldest_first: list[Sequence], cache: PrefixCache) -> list[Sequence]:
    return oldest_first


def longest_output(oldest_first: list[Sequence], cache: PrefixCache) -> list[Sequence]:
    return sorted(oldest_first, key=lambda sequence: -sequence.tokens_left)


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
            branches[sequence.match[depth] if depth < len(sequence.match) else None].append(
                sequence
            )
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
