"""Keeps a wide request from making the passes that it shares with others slow."""

from collections import Counter

from dllm_backend.scheduler.sequence import RequestState, Run, Sequence

LEAST_SHARE = 4  # sequences
SLOW_PASS_S = 0.08  # a GPU's passes are quicker, so there a share soon grows to the whole request


def within_shares(
    ready: list[tuple[Sequence, Run]],
) -> tuple[list[tuple[Sequence, Run]], dict[RequestState, int]]:
    """Those whose turn it is, in the same order, and how many that is of each wide request."""
    taken: Counter[RequestState] = Counter()
    chosen = set()
    for sequence, _ in sorted(ready, key=lambda pair: pair[1].last_batch):
        if taken[sequence.owner] < max(LEAST_SHARE, sequence.owner.pass_share):
            taken[sequence.owner] += 1
            chosen.add(sequence)
    wide = {owner: count for owner, count in taken.items() if count >= LEAST_SHARE}
    return [pair for pair in ready if pair[0] in chosen], wide


def adapt_shares(taken: dict[RequestState, int], seconds: float) -> None:
    """Towards what would have filled the time, but at most doubling."""
    for owner, count in taken.items():
        owner.pass_share = int(count * SLOW_PASS_S / max(seconds, SLOW_PASS_S / 2))
