"""Keeps large requests from holding up small ones.

Three rules do it. A waiting sequence may claim a running one's place. A wide request, which is one
with many sequences, gets only a share of each pass. A long prompt goes in smaller chunks beside a
running answer. The last two follow the time that passes take, and a GPU's are so quick that they
soon limit nothing there.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from dllm_backend.batch import Segment
from dllm_backend.scheduler.sequence import RequestState, Run, Sequence

Ready = list[tuple[Sequence, Run]]

WIDE_SHARE = 0.25  # of the running sequences; a request with more leaves room for its equals
# A share counts canvases, of which a sequence with drafts has several.
MIN_SHARE, SHARED_PASS_S = 4, 0.06
MIN_PROMPT_ROWS, FIRST_PROMPT_ROWS = 32, 128
# A pass with prompt rows may take this long, or this many times as long as one without.
PROMPT_PASS_S, PLAIN_PASSES = 0.12, 2


class Fairness:
    def __init__(
        self, running: dict[Sequence, Run], owners: Counter[RequestState], max_prompt_rows: int
    ) -> None:
        """It only reads `running`, and `owners`, which counts those by request."""
        self._running, self._owners, self._max_prompt_rows = running, owners, max_prompt_rows
        self.prompt_rows = min(max_prompt_rows, FIRST_PROMPT_ROWS)  # that fit the time
        self._plain_pass_s = 0.0

    def preemption_policy(self) -> "PreemptionPolicy":
        return PreemptionPolicy(self._running, self._owners)

    def within_shares(self, ready: Ready) -> tuple[Ready, set[RequestState]]:
        """Those whose turn it is, in the same order, and the requests that were held to a share."""
        owners = self._owners
        has_wide = 1 < len(owners) <= len(self._running) - MIN_SHARE
        # Small by all its samples, or a wide one would hold the others back as it nears its end.
        if not has_wide or all(len(owner.sequences) >= MIN_SHARE for owner in owners):
            return ready, set()
        taken: Counter[RequestState] = Counter()
        chosen = set()
        for sequence, run in sorted(ready, key=lambda pair: pair[1].last_batch):
            if taken[sequence.owner] < max(MIN_SHARE, sequence.owner.pass_share):
                taken[sequence.owner] += 1 + (run.extra_canvases if run.steps_launched else 0)
                chosen.add(sequence)
        wide = {owner for owner, count in taken.items() if count >= MIN_SHARE}
        return [pair for pair in ready if pair[0] in chosen], wide

    def prompt_budget(self, ready: Ready) -> int:
        """Fewer rows beside an answer that is being written, but never too few for a block."""
        limit = self._max_prompt_rows
        if self.prompt_rows == limit:
            return limit
        reading = [s.reserved_rows for s, run in ready if run.computed < run.prefill_end]
        if not reading:
            return limit
        # An answer that is between two blocks is in no pass, but it waits for this one too.
        running = self._running.items()
        writing = sum([s.reserved_rows for s, run in running if run.computed >= run.prefill_end])
        # As many rows as the answers have can at most double the pass.
        return min(limit, max(self.prompt_rows, writing, *reading)) if writing else limit

    def adapt_shares(
        self, wide: set[RequestState], ran: Iterable[tuple[Sequence, Segment]], seconds: float
    ) -> None:
        """Towards what would have filled the time, but at most double what was in the pass."""
        if not wide:
            return
        used: Counter[RequestState] = Counter()
        for sequence, segment in ran:
            used[sequence.owner] += segment.num_canvases
        for owner in wide:
            owner.pass_share = int(used[owner] * SHARED_PASS_S / max(seconds, SHARED_PASS_S / 2))

    def adapt_prompt_budget(self, prompt_rows: int, seconds: float) -> None:
        if not prompt_rows:
            self._plain_pass_s = seconds
            return
        allowed_s = max(PROMPT_PASS_S, PLAIN_PASSES * self._plain_pass_s)
        # All of the pass's time is put down to the prompt, so this errs on the low side.
        fitting = int(prompt_rows * allowed_s / max(seconds, 1e-6))
        if seconds <= allowed_s:
            self.prompt_rows = min(self._max_prompt_rows, max(self.prompt_rows, fitting))
        elif prompt_rows >= MIN_PROMPT_ROWS:
            self.prompt_rows = min(self._max_prompt_rows, max(MIN_PROMPT_ROWS, fitting))


class PreemptionPolicy:
    """Whose places a waiting sequence may take, among one moment's running sequences."""

    def __init__(self, running: Collection[Sequence], owners: Counter[RequestState]) -> None:
        self._running, self._owners = running, owners
        self._least_urgent = max([sequence.urgency for sequence in running], default=None)
        limit = max(1, WIDE_SHARE * len(running))
        self._wide = [owner for owner, count in owners.items() if count > limit]

    def victims(self, claimant: Sequence) -> list[Sequence]:
        """The first is the one to preempt first."""
        priority, owners = claimant.priority, self._owners
        # It stays the wider one, so the two never trade a place back and forth.
        wider = [
            owner
            for owner in self._wide
            if owner.request.priority >= priority and owners[owner] > owners[claimant.owner] + 1
        ]
        if not wider and (self._least_urgent is None or self._least_urgent <= priority):
            return []
        victims = [s for s in self._running if s.urgency > priority or s.owner in wider]
        return sorted(victims, key=lambda s: (s.urgency, owners[s.owner]))[::-1]
