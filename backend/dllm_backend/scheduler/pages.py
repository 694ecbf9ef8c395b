"""Who holds which page of the KV pool. Each page is free, in a lease, or idle in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from dllm_backend.scheduler.prefix_cache import Node, PrefixCache


@dataclass(eq=False, slots=True)
class Lease:
    """The pages of a running sequence. It outlives the sequence's run while a pass is in flight.

    len(path) * page_size <= confirmed <= computed
    """

    pages: tuple[int, ...]
    path: list[Node]  # the leading pages, which are in the cache and read-only
    computed: int  # rows that will be exact once the passes in flight land
    confirmed: int  # rows that are exact now
    prefill_end: int = 0  # rows before this count against the budget for prompts
    in_flight: int = 0
    writes_from: int = 0  # the first row of the latest pass


class PagePool:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.cache = PrefixCache()
        # A stack: used pages are reused first, so untouched ones never become resident.
        self._free = list(reversed(range(num_pages)))

    @property
    def available_pages(self) -> int:
        return len(self._free) + self.cache.evictable_pages

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def lease(self, prefix: Sequence[Node]) -> Lease:
        self.cache.lock(prefix)
        rows = len(prefix) * self.page_size
        return Lease(tuple(node.page for node in prefix), list(prefix), rows, rows)

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Makes the lease cover `tokens` positions, if the pool has the pages."""
        missing = self.pages_for(tokens) - len(lease.pages)
        if missing > self.available_pages:
            return False
        lease.pages += tuple(
            self._free.pop() if self._free else self.cache.evict() for _ in range(missing)
        )
        return True

    def publish(self, lease: Lease, keys: Sequence[bytes]) -> None:
        """Puts the lease's next pages into the cache. Where it has a twin, ours is freed."""
        pages = list(lease.pages)
        for index, key in enumerate(keys, start=len(lease.path)):
            cached = self.cache.extend(lease.path, key, pages[index])
            if cached != pages[index]:
                self._free.append(pages[index])
                pages[index] = cached
        lease.pages = tuple(pages)

    def release(self, lease: Lease) -> None:
        self.cache.unlock(lease.path)
        self._free.extend(reversed(lease.pages[len(lease.path) :]))
