"""The pages of layers with a sliding window, which have a pool of their own.

A running sequence holds only those that its next passes write or can see. It is admitted with a
reservation for the most that this can be, and one prefill chunk's worth is kept beside all the
reservations. So a pass always gets its pages, and nothing is preempted for them.

A page that a sequence lets go of stays with its node of the prefix cache until it is needed. A
prefix can be reused only where the window before its end is whole.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from dllm_backend.batch import Capacity, Ints, Segment
from dllm_backend.request import SequenceSpec
from dllm_backend.scheduler.kv_cache import Node
from dllm_backend.scheduler.sequence import Run, Sequence

# A conversation's next prompt may part from this one a little before its end.
SLACK_PAGES = 2


@dataclass(eq=False, slots=True)
class CachedPage:
    page: int
    locks: int = 0
    is_wanted: bool = False  # it lies before a place where later prompts are likely to go on


@dataclass(slots=True)
class WindowTable:
    """first <= shared <= len(pages). The pages before `first` have been let go of."""

    pages: Ints  # replaced and never changed, because passes in flight hold it too
    first: int
    shared: int  # from `first` to here they are cached, and read-only
    reserved: int
    landmarks: tuple[int, int]  # in pages: where its prompt parts from the cached ones, and ends


class WindowCache:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self._size = capacity, capacity.page_size
        self._free = list(reversed(range(capacity.num_window_pages)))
        self._tables: dict[Run, WindowTable] = {}
        self._cached: dict[Node, CachedPage] = {}
        # Without locks, least recently used first. One long prompt's middle would push out every
        # other conversation's end, so wanted pages go last.
        self._passed: OrderedDict[Node, None] = OrderedDict()
        self._wanted: OrderedDict[Node, None] = OrderedDict()
        chunk_pages = -(-capacity.chunked_prefill_size // self._size)
        self._unreserved = self._reservable = capacity.num_window_pages - chunk_pages

    @property
    def reserved_share(self) -> float:
        return min(1.0, 1 - self._unreserved / self._reservable) if self._tables else 0.0

    @property
    def available_pages(self) -> int:
        return len(self._free) + len(self._passed) + len(self._wanted)

    def can_reserve(self, sequence: Sequence, leaving: Collection[Run] = ()) -> bool:
        """Once those runs have left. The pool is large enough for any sequence alone."""
        room = self._unreserved + sum(self._tables[run].reserved for run in leaving)
        return len(self._tables) == len(leaving) or self._reservation(sequence) <= room

    def usable_prefix(self, sequence: Sequence) -> list[Node]:
        """As much of its match as ends in a whole window."""
        match = sequence.match
        end, first = len(match), self._first_page(sequence.sample, len(match) * self._size)
        for index in reversed(range(end)):
            if index < first:
                break
            if match[index] not in self._cached:
                end, first = index, self._first_page(sequence.sample, index * self._size)
        return match[:end]

    def acquire(self, sequence: Sequence, run: Run) -> None:
        prefix, sample = run.block_table.cached, sequence.sample
        first = self._first_page(sample, len(prefix) * self._size)
        pages = array("q", [0] * first + [self._lock(node) for node in prefix[first:]])
        landmarks = len(sequence.match), len(sample.prompt) // self._size
        reserved = self._reservation(sequence)
        self._tables[run] = WindowTable(pages, first, len(prefix), reserved, landmarks)
        self._unreserved -= reserved

    def add_pages(self, runs: Iterable[Run], batch: Iterable[Segment]) -> None:
        for run, segment in zip(runs, batch, strict=True):
            table = self._tables[run]
            if (missing := -(-segment.end // self._size) - len(table.pages)) > 0:
                table.pages = table.pages + array("q", [self._take() for _ in range(missing)])
            unused = len(segment.pages) - len(table.pages)
            segment.window_pages = table.pages + array("q", [0]) * unused

    def advance(self, sequence: Sequence, run: Run, settled_rows: int) -> None:
        """Caches what the run has published, and lets go of what no later row can see."""
        table, nodes = self._tables[run], run.block_table.cached
        if table.shared < len(nodes):
            pages = table.pages[:]
            for index in range(table.shared, len(nodes)):
                cached = self._cached.setdefault(nodes[index], CachedPage(pages[index]))
                if cached.page != pages[index]:
                    self._free.append(pages[index])
                pages[index] = self._lock(nodes[index])
            table.pages, table.shared = pages, len(nodes)
        reach = self._capacity.window_pages_for(self._capacity.window) + SLACK_PAGES
        for index in range(table.first, self._first_page(sequence.sample, settled_rows)):
            is_wanted = any(0 < landmark - index <= reach for landmark in table.landmarks)
            self._let_go(table, nodes, index, is_wanted=is_wanted)

    def undo(self, run: Run) -> None:
        """After a failed pass, whose chunk may go to another sequence next."""
        table, kept = self._tables[run], -(-run.confirmed // self._size)
        self._free += table.pages[kept:]
        table.pages = table.pages[:kept]

    def release(self, run: Run) -> None:
        table = self._tables.pop(run)
        self._unreserved += table.reserved
        for index in range(table.first, len(table.pages)):
            self._let_go(table, run.block_table.cached, index, is_wanted=True)

    def check_invariants(self) -> None:
        """Each page is in exactly one place, and has a lock for each holder."""
        private, holders = [], Counter[Node]()
        for run, table in self._tables.items():
            private += table.pages[table.shared :].tolist()
            holders.update(run.block_table.cached[table.first : table.shared])
        cached = [own.page for own in self._cached.values()]
        assert sorted(self._free + private + cached) == list(range(self._capacity.num_window_pages))
        assert all(own.locks == holders[node] for node, own in self._cached.items())
        assert {*self._passed, *self._wanted} == self._cached.keys() - holders.keys()

    def _reservation(self, sequence: Sequence) -> int:
        """With overlap, the passes in flight can span a commit, a canvas and the next canvas."""
        sample, generation = sequence.sample, sequence.generation
        whole = len(sample.prompt) + (generation.max_tokens if generation else 0)
        images = [span.end - span.start for span in sample.images if span.two_way]
        behind = max([self._capacity.window, *images])
        rows = behind + 2 * sequence.canvas_rows + sequence.reserved_rows
        return self._capacity.window_pages_for(min(rows, whole + sequence.canvas_rows))

    def _first_page(self, sample: SequenceSpec, row: int) -> int:
        """The first that this row, or any after it, can see. An image's rows may see all of it."""
        starts = [own.start for own in sample.images if own.two_way and own.start <= row < own.end]
        return max(0, min([row + 1 - self._capacity.window, *starts])) // self._size

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        node, _ = (self._passed or self._wanted).popitem(last=False)
        return self._cached.pop(node).page

    def _lock(self, node: Node) -> int:
        own = self._cached[node]
        own.locks += 1
        (self._wanted if own.is_wanted else self._passed).pop(node, None)
        return own.page

    def _let_go(
        self, table: WindowTable, nodes: list[Node], index: int, *, is_wanted: bool
    ) -> None:
        """Of the table's first page."""
        table.first = index + 1
        if index >= table.shared:
            table.shared = table.first
            self._free.append(table.pages[index])
            return
        own = self._cached[nodes[index]]
        own.locks -= 1
        own.is_wanted |= is_wanted
        if not own.locks:
            (self._wanted if own.is_wanted else self._passed)[nodes[index]] = None
