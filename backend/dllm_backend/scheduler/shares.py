"""Keeps a wide request from making the passes that it shares with small ones slow."""

from collections import Counter
from collections.abc import Iterable

from dllm_backend.batch import Segment
from dllm_backend.scheduler.sequence import RequestState, Run, Sequence

# A share counts sequences, and their drafts too, since each has as many rows as a canvas.
LEAST_SHARE = 4
SLOW_PASS_S = 0.06  # a GPU's passes are quicker, so there a share soon grows to the whole request


def is_small(request: RequestState) -> bool:
    """By all its samples, or a wide request would hold the others back as it nears its end."""
    return len(request.sequences) < LEAST_SHARE


def within_shares(
    ready: list[tuple[Sequence, Run]],
) -> tuple[list[tuple[Sequence, Run]], set[RequestState]]:
    """Those whose turn it is, in the same order, and the requests that are wide."""
    taken: Counter[RequestState] = Counter()
    chosen = set()
    for sequence, run in sorted(ready, key=lambda pair: pair[1].last_batch):
        if taken[sequence.owner] < max(LEAST_SHARE, sequence.owner.pass_share):
            taken[sequence.owner] += 1 + (run.guesses if run.steps_launched else 0)
            chosen.add(sequence)
    wide = {owner for owner, count in taken.items() if count >= LEAST_SHARE}
    return [pair for pair in ready if pair[0] in chosen], wide


def adapt_shares(
    wide: set[RequestState], ran: Iterable[tuple[Sequence, Segment]], seconds: float
) -> None:
    """Towards what would have filled the time, but at most double what was in the pass."""
    if not wide:
        return
    used: Counter[RequestState] = Counter()
    for sequence, segment in ran:
        used[sequence.owner] += 1 + (len(segment.drafts.pages) if segment.drafts else 0)
    for owner in wide:
        owner.pass_share = int(used[owner] * SLOW_PASS_S / max(seconds, SLOW_PASS_S / 2))
