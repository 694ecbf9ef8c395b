"""When a waiting sequence may take the place of a running one."""

from collections import Counter
from collections.abc import Collection

from dllm_backend.scheduler.sequence import RequestState, Sequence

WIDE_SHARE = 0.25  # of the running sequences; a request with more leaves room for its equals


class Claims:
    """For one moment's running sequences. `owners` counts them by request."""

    def __init__(self, running: Collection[Sequence], owners: Counter[RequestState]) -> None:
        self._running, self._owners = running, owners
        self._least_urgent = max([sequence.urgency for sequence in running], default=None)
        most = max(1, WIDE_SHARE * len(running))
        self._wide = [owner for owner, count in owners.items() if count > most]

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
