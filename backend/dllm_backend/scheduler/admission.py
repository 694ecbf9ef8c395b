"""Which sequences run: admission against the budgets, and preemption."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from dllm_backend.batch import Capacity, Worker
from dllm_backend.scheduler.fairness import Fairness
from dllm_backend.scheduler.kv_cache import KVCacheManager, Node
from dllm_backend.scheduler.policies import POLICIES, WINDOW, Waiting, aged_priority
from dllm_backend.scheduler.sequence import RequestState, Run, Sequence
from dllm_backend.scheduler.stats import SchedulerStats
from dllm_backend.scheduler.windows import WindowCache
from dllm_backend.settings import Settings


class Reserve:
    """Admission reserves pages for a fraction of each request's remaining `max_tokens`.

    Most answers end well before that, so the fraction falls at each step without a preemption,
    and rises after one.
    """

    FIRST, MIN, FALL_PER_STEP, RISE = 0.5, 0.1, 0.001, 0.2

    def __init__(self, capacity: Capacity) -> None:
        self.fraction = self.FIRST
        self._clip, self._page_size = min(2048, capacity.total_tokens // 4), capacity.page_size

    def missing_pages(self, runs: dict[Sequence, Run]) -> int:
        """What these sequences lack of their reserve. It runs over all of them at most steps."""
        fraction, clip, size, missing = self.fraction, self._clip, self._page_size, 0
        for sequence, run in runs.items():
            left = sequence.answer.tokens_left
            wanted = len(sequence.tokens) + int(fraction * (left if left < clip else clip))
            if (short := wanted - len(run.block_table.pages) * size) > 0:
                missing += -(-short // size)
        return missing

    def adapt(self, *, preempted: bool) -> None:
        change = self.RISE if preempted else -self.FALL_PER_STEP
        self.fraction = min(1.0, max(self.MIN, self.fraction + change))


@dataclass(slots=True)
class Prefill:
    """The prompts that are being computed: the rows still to do, and each one's next page."""

    rows: int = 0
    pages: set[tuple[Node | None, bytes]] = field(default_factory=set)


class Admission:
    """Every unfinished sequence is either waiting, or running and holding pages."""

    def __init__(self, worker: Worker, settings: Settings) -> None:
        self.capacity = capacity = worker.capacity
        self.settings = settings
        self.stats = SchedulerStats(capacity.total_tokens, worker.kernel_fallbacks)
        self.kv_cache = KVCacheManager(capacity.num_pages, capacity.page_size)
        self.windows = WindowCache(capacity) if capacity.window else None
        self.waiting = Waiting(POLICIES[settings.schedule_policy], self.kv_cache.prefix_cache)
        self.running: dict[Sequence, Run] = {}  # in the order of admission
        self.draining: set[Run] = set()  # ended, but a pass in flight still writes their pages
        # Sums over the running sequences. The first is never above max_batch_tokens.
        self.reserved_rows = self.canvas_rows = self.block_rows = 0
        self._owners: Counter[RequestState] = Counter()  # the running sequences of each request
        self._adapters: Counter[object] = Counter()  # and those of each adapter
        self.is_paused = False
        self.fairness = Fairness(self.running, self._owners, capacity.chunked_prefill_size)
        self._reserve = Reserve(capacity)
        self._max_running = min(settings.max_running_requests, capacity.max_running_requests)
        self._caches_prefixes = settings.prefix_cache
        self._release_canvas = worker.release

    @property
    def running_requests(self) -> int:
        return len(self._owners)

    def update(self, now: float) -> None:
        had_room = self._grow_block_tables(now)
        self._reserve.adapt(preempted=not had_room)
        if not had_room or not self.waiting or self.is_paused or not self._make_way(now):
            return
        if self.waiting and len(self.running) < self._max_running:
            self._admit(now)

    def pause(self, now: float) -> None:
        """No sequence runs until `is_paused` is cleared. Each then goes on as if it never had."""
        self.is_paused = True
        for sequence in list(self.running):
            self._preempt(sequence, now)

    def remove(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        if run := self.running.pop(sequence, None):
            sequence.run = None
            self._count(sequence, -1)
            self._release_canvas(sequence.id)
            self.draining.add(run)
            self.release_if_drained(run)

    def release_if_drained(self, run: Run) -> None:
        if not run.in_flight and run in self.draining:
            self.draining.remove(run)
            if self.windows:
                self.windows.release(run)
            self.kv_cache.release(run.block_table)

    def publish(self, sequence: Sequence, run: Run) -> None:
        """Offers the prefix cache those of the sequence's pages that no pass will write again."""
        table, size = run.block_table, self.kv_cache.page_size
        is_due = self._caches_prefixes and sequence.first_row >= (len(table.cached) + 1) * size
        if not is_due and not self.windows:
            return
        settled = min(run.confirmed, sequence.first_row, *(s.start for s in run.in_flight))
        if is_due and (pages := settled // size) > len(table.cached):
            self.kv_cache.publish(table, sequence.page_keys()[len(table.cached) : pages])
        if self.windows:
            self.windows.advance(sequence, run, settled)

    def _grow_block_tables(self, now: float) -> bool:
        """Finds pages for newly opened canvases. False if some had to be taken from others."""
        size, grow = self.kv_cache.page_size, self.kv_cache.grow
        had_room, runs = True, self.running.items()
        for sequence in [s for s, run in runs if len(run.block_table.pages) * size < s.end_row]:
            while sequence.run and not grow(sequence.run.block_table, sequence.end_row):
                had_room = False
                if self.draining:
                    break  # pages are on their way back, so it sits this pass out
                newest_first = reversed(self.running)
                victim = max(newest_first, key=lambda s: (s.priority, self._owners[s.owner]))
                self._preempt(victim, now)
        return had_room

    def _preempt(self, sequence: Sequence, now: float, *, keeps_place: bool = True) -> None:
        """It will start its canvas again, and come to the same tokens by the same steps."""
        self.remove(sequence)
        sequence.waiting_since = now
        if not keeps_place:
            sequence.queued_at = now
        self.waiting.add(sequence)
        self.stats.preemptions_total += 1

    def _make_way(self, now: float) -> bool:
        """Starts those that have a claim to a running sequence's place, preempting if they must.

        False if one waits for pages that are on their way back, which no other may then take.
        """
        policy = self.fairness.preemption_policy()
        for sequence in self.waiting.most_urgent(now):
            if not (victims := policy.victims(sequence)) or not self._has_slot_for(sequence):
                continue
            prefill = self._prefill(up_to=sequence.priority)
            if prefill.rows >= self.capacity.chunked_prefill_size:
                break
            if not self._can_start_its_prompt(sequence, prefill):
                continue
            run = self._new_run(sequence)
            if self._free_room(sequence, run, victims, now):
                self._start(sequence, run, now)
                policy = self.fairness.preemption_policy()
            else:
                self.kv_cache.release(run.block_table)
                return not self.draining
        return True

    def _free_room(self, claimant: Sequence, run: Run, victims: list[Sequence], now: float) -> bool:
        kv_cache = self.kv_cache
        needed = kv_cache.pages_for(claimant.end_row) - len(run.block_table.pages)
        held = {page for victim in victims for page in self.running[victim].block_table.pages}
        if needed > kv_cache.available_pages + len(held):
            return False
        leaving = [*self.draining, *(self.running[victim] for victim in victims)]
        if self.windows and not self.windows.can_reserve(claimant, leaving):
            return False
        while not self._has_rows_for(claimant) or not self._has_pages_for(claimant, needed):
            if not victims or (self.draining and self._has_rows_for(claimant)):
                return False
            self._preempt(victims.pop(0), now, keeps_place=False)
        return True

    def _admit(self, now: float) -> None:
        kv_cache, prefill = self.kv_cache, self._prefill()
        reserved_pages = self._reserve.missing_pages(self.running)
        awaits_slot = False  # then no later adapter may start, or that one could wait for ever
        for sequence in islice(self.waiting.ranked(now), WINDOW):
            if sequence.sample.adapter and (awaits_slot or not self._has_slot_for(sequence)):
                awaits_slot = True
                continue
            if prefill.rows >= self.capacity.chunked_prefill_size:
                break
            can_start = self._can_start_its_prompt(sequence, prefill)
            if not self._has_rows_for(sequence):
                break
            if not can_start:
                continue
            run = self._new_run(sequence)
            needed = kv_cache.pages_for(sequence.end_row) - len(run.block_table.pages)
            wanted = max(needed, self._reserve.missing_pages({sequence: run}))
            if not self._has_pages_for(
                sequence, reserved_pages + (wanted if self.running else needed)
            ):
                kv_cache.release(run.block_table)
                break  # smaller ones behind it must not keep it out for ever
            self._start(sequence, run, now)
            reserved_pages += wanted - needed
            if run.confirmed < run.prefill_end:
                self._add_prompt(prefill, sequence, run)

    def _prefill(self, up_to: float = math.inf) -> Prefill:
        """Of the running sequences that are at least this urgent."""
        prefill = Prefill()
        for sequence, run in self.running.items():
            if run.confirmed < run.prefill_end and sequence.urgency <= up_to:
                self._add_prompt(prefill, sequence, run)
        return prefill

    def _add_prompt(self, prefill: Prefill, sequence: Sequence, run: Run) -> None:
        prefill.rows += max(0, run.prefill_end - run.computed)
        if page := self._next_page(sequence, run.block_table.cached):
            prefill.pages.add(page)

    def _can_start_its_prompt(self, sequence: Sequence, prefill: Prefill) -> bool:
        """Not while another computes its next page: soon it can take that from the cache."""
        self.kv_cache.prefix_cache.match(sequence.match, sequence.page_keys())
        prefix = self._usable_prefix(sequence)
        sequence.expect_cached(len(prefix) * self.kv_cache.page_size)
        return self._next_page(sequence, prefix) not in prefill.pages

    def _new_run(self, sequence: Sequence) -> Run:
        """It locks its prefix, or those pages would count as evictable."""
        table = self.kv_cache.acquire(self._usable_prefix(sequence))
        cached_rows = len(table.pages) * self.kv_cache.page_size
        return Run(table, cached_rows, cached_rows, prefill_end=sequence.first_row)

    def _usable_prefix(self, sequence: Sequence) -> list[Node]:
        return self.windows.usable_prefix(sequence) if self.windows else sequence.match

    def _has_pages_for(self, sequence: Sequence, count: int) -> bool:
        has_window = not self.windows or self.windows.can_reserve(sequence)
        return has_window and count <= self.kv_cache.available_pages

    def _has_slot_for(self, sequence: Sequence) -> bool:
        adapter, used = sequence.sample.adapter, self._adapters
        return not adapter or adapter in used or len(used) < self.capacity.max_adapters

    def _has_rows_for(self, sequence: Sequence) -> bool:
        capacity = self.capacity
        leaves_rows = self.running and sequence.sample.attention.keeps_context
        max_rows = capacity.max_canvas_rows if leaves_rows else capacity.max_batch_tokens
        fits = self.canvas_rows + sequence.canvas_rows <= max_rows
        fits &= self.reserved_rows + sequence.reserved_rows <= capacity.max_batch_tokens
        return fits and len(self.running) < self._max_running

    def _next_page(self, sequence: Sequence, path: list[Node]) -> tuple[Node | None, bytes] | None:
        """The place in the tree of the first page that the sequence has to compute."""
        keys = sequence.page_keys()
        if not self._caches_prefixes or len(path) == len(keys):
            return None
        return path[-1] if path else None, keys[len(path)]

    def _start(self, sequence: Sequence, run: Run, now: float) -> None:
        self.kv_cache.grow(run.block_table, sequence.end_row)
        if self.windows:
            self.windows.acquire(sequence, run)
        self.waiting.discard(sequence)
        self.running[sequence] = sequence.run = run
        self._count(sequence, 1)
        earned = aged_priority(sequence.priority, max(0, now - sequence.waiting_since))
        sequence.urgency = min(sequence.urgency, earned)
        owner, stats = sequence.owner, self.stats
        if owner.admitted_at is None:
            owner.admitted_at, owner.cached_tokens = now, run.computed
            stats.prompt_tokens_total += owner.num_input_tokens
            stats.cached_prompt_tokens_total += owner.cached_tokens
            stats.observations.append(("queue_time_seconds", now - owner.request.arrival))

    def _count(self, sequence: Sequence, sign: int) -> None:
        self.reserved_rows += sign * sequence.reserved_rows
        self.canvas_rows += sign * sequence.canvas_rows
        self.block_rows += sign * sequence.sample.attention.block_rows
        self._owners[sequence.owner] += sign
        if not self._owners[sequence.owner]:
            del self._owners[sequence.owner]
        if adapter := sequence.sample.adapter:
            self._adapters += Counter({adapter: sign})  # which drops a count of 0
