"""Which sequences run: admission against the budgets, and preemption when pages run out."""

from itertools import islice

from dllm_backend.batch import Capacity
from dllm_backend.scheduler.pages import Lease, PagePool
from dllm_backend.scheduler.policies import POLICIES, WINDOW, Waiting, aged_priority
from dllm_backend.scheduler.prefix_cache import Node
from dllm_backend.scheduler.sequence import Sequence
from dllm_backend.scheduler.stats import Stats
from dllm_backend.settings import Settings


class Reserve:
    """A guess at how many more tokens a sequence will write.

    Most answers end well before `max_tokens`, so the share sinks while all goes well, and
    jumps after a preemption.
    """

    FIRST_SHARE, LEAST_SHARE, SINK_PER_STEP, JUMP = 0.5, 0.1, 0.001, 0.2

    def __init__(self, capacity: Capacity) -> None:
        self.share = self.FIRST_SHARE
        self._clip, self._page_size = min(2048, capacity.total_tokens // 4), capacity.page_size

    def missing_pages(self, leases: dict[Sequence, Lease]) -> int:
        """What these sequences lack for that. It runs over all of them at most steps."""
        share, clip, size, missing = self.share, self._clip, self._page_size, 0
        for sequence, lease in leases.items():
            left = sequence.tokens_left
            wanted = len(sequence.tokens) + int(share * (left if left < clip else clip))
            if (short := wanted - len(lease.pages) * size) > 0:
                missing += -(-short // size)
        return missing

    def adapt(self, *, preempted: bool) -> None:
        change = self.JUMP if preempted else -self.SINK_PER_STEP
        self.share = min(1.0, max(self.LEAST_SHARE, self.share + change))


class Admission:
    """Every unfinished sequence is either waiting, or running and holding a lease."""

    def __init__(self, capacity: Capacity, settings: Settings, stats: Stats) -> None:
        self.pool = PagePool(capacity.num_pages, capacity.page_size)
        self.waiting = Waiting(POLICIES[settings.schedule_policy], self.pool.cache)
        self.running: dict[Sequence, Lease] = {}  # in the order of admission
        self.held_rows = 0  # of the running sequences; never above max_batch_tokens
        self.reserve = Reserve(capacity)
        self._draining: set[Lease] = set()  # given up, but a pass in flight still writes them
        self._capacity = capacity
        self._settings = settings
        self._stats = stats

    def update(self, now: float) -> None:
        had_room = self._grow_leases(now)
        self.reserve.adapt(preempted=not had_room)
        if had_room and self.waiting and len(self.running) < self._settings.max_running_requests:
            self._admit(now)

    def remove(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        if lease := self.running.pop(sequence, None):
            self.held_rows -= sequence.held_rows
            sequence.lease = sequence.placeholder = None
            if lease.in_flight:
                self._draining.add(lease)
            else:
                self.pool.release(lease)

    def land(self, lease: Lease) -> None:
        lease.in_flight -= 1
        if not lease.in_flight and lease in self._draining:
            self._draining.remove(lease)
            self.pool.release(lease)

    def publish(self, sequence: Sequence, lease: Lease) -> None:
        """Offers the cache those of the sequence's pages that are exact and finished with."""
        if sequence.first_row < (len(lease.path) + 1) * self.pool.page_size:
            return
        rows = min(lease.confirmed, lease.writes_from) if lease.in_flight else lease.confirmed
        pages = min(rows, sequence.first_row) // self.pool.page_size
        if pages > len(lease.path) and self._settings.prefix_cache:
            self.pool.publish(lease, sequence.page_keys()[len(lease.path) : pages])

    def _grow_leases(self, now: float) -> bool:
        """Finds pages for newly opened canvases. False if some had to be taken from others."""
        size, had_room = self.pool.page_size, True
        for sequence in [s for s, lease in self.running.items() if len(lease.pages) * size < s.end]:
            while sequence.lease and not self.pool.grow(sequence.lease, sequence.end):
                had_room = False
                if self._draining:
                    break  # pages are on their way back; sit this pass out
                self._preempt(max(reversed(self.running), key=lambda s: aged_priority(s, now)))
        return had_room

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence)
        self._stats.preemptions_total += 1

    def _admit(self, now: float) -> None:
        pool, capacity = self.pool, self._capacity
        reserved_pages, prompt_rows = self.reserve.missing_pages(self.running), 0
        being_computed: set[tuple[Node | None, bytes]] = set()

        def count_prompt(sequence: Sequence, lease: Lease) -> None:
            nonlocal prompt_rows
            prompt_rows += max(0, lease.prefill_end - lease.computed)
            if page := self._next_page(sequence, lease.path):
                being_computed.add(page)

        for sequence, lease in self.running.items():
            if lease.confirmed < lease.prefill_end:
                count_prompt(sequence, lease)
        for sequence in islice(self.waiting.ranked(now), WINDOW):
            if (
                len(self.running) == self._settings.max_running_requests
                or self.held_rows + sequence.held_rows > self._most_held_rows(sequence)
                or prompt_rows >= capacity.chunked_prefill_size
            ):
                break
            pool.cache.match(sequence.match, sequence.page_keys())
            if self._next_page(sequence, sequence.match) in being_computed:
                continue  # soon it can take that page from the cache
            # Locked first, or the prefix's own pages would count as evictable.
            lease = pool.lease(sequence.match)
            needed = pool.pages_for(sequence.end) - len(lease.pages)
            wanted = max(needed, self.reserve.missing_pages({sequence: lease}))
            if (wanted if self.running else needed) > pool.available_pages - reserved_pages:
                pool.release(lease)
                break  # smaller ones behind it must not keep it out for ever
            self._start(sequence, lease, now)
            reserved_pages += wanted - needed
            if lease.confirmed < lease.prefill_end:
                count_prompt(sequence, lease)

    def _most_held_rows(self, sequence: Sequence) -> int:
        """Canvases leave part of a pass to prompts and commits, if there can be any."""
        rows, for_prompts = self._capacity.max_batch_tokens, self._capacity.chunked_prefill_size
        return (
            rows
            if sequence.frame.horizon or not self.running
            else max(rows - for_prompts, rows // 2)
        )

    def _next_page(self, sequence: Sequence, path: list[Node]) -> tuple[Node | None, bytes] | None:
        """The place in the tree of the first page that the sequence has to compute."""
        keys = sequence.page_keys()
        if not self._settings.prefix_cache or len(path) == len(keys):
            return None
        return path[-1] if path else None, keys[len(path)]

    def _start(self, sequence: Sequence, lease: Lease, now: float) -> None:
        self.pool.grow(lease, sequence.end)
        lease.prefill_end = sequence.first_row
        self.waiting.discard(sequence)
        self.running[sequence] = sequence.lease = lease
        self.held_rows += sequence.held_rows
        job, stats = sequence.job, self._stats
        if job.admitted_at is None:
            job.admitted_at, job.cached_tokens = now, lease.computed
            stats.prompt_tokens_total += job.num_input_tokens
            stats.cached_prompt_tokens_total += job.cached_tokens
            stats.observations.append(("queue_time_seconds", now - job.request.arrival))
