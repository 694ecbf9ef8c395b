"""Who holds which page of the KV pool. Each is free, in a block table, or in the prefix cache."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dllm_backend.batch import Ints


@dataclass(eq=False, slots=True)
class Node:
    page: int
    key: bytes
    siblings: dict[bytes, "Node"]  # the parent's children, among which this node stands
    children: dict[bytes, "Node"]
    locks: int
    evicted: bool = False


class PrefixCache:
    """Paths are locked whole and unlocked from their deep end. So a node is never idle for
    longer than its children, and the least recently used one is always a leaf.
    """

    def __init__(self) -> None:
        self._roots: dict[bytes, Node] = {}
        self._idle: OrderedDict[Node, None] = OrderedDict()  # least recently used first

    @property
    def evictable_pages(self) -> int:
        return len(self._idle)

    def match(self, path: list[Node], keys: Sequence[bytes]) -> None:
        """Brings `path`, the result of an earlier match, up to date with the tree."""
        while path and path[-1].evicted:
            path.pop()
        while len(path) < len(keys) and (node := self._children(path).get(keys[len(path)])):
            path.append(node)

    def lock(self, path: Sequence[Node]) -> None:
        for node in path:
            node.locks += 1
            self._idle.pop(node, None)

    def unlock(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            node.locks -= 1
            if not node.locks:
                self._idle[node] = None

    def extend(self, path: list[Node], key: bytes, page: int) -> int:
        """Adds a page to a locked path. Returns the page that the tree holds for this key,
        which is another one if the key was there already.
        """
        siblings = self._children(path)
        if node := siblings.get(key):
            self.lock([node])
        else:
            node = siblings[key] = Node(page, key, siblings, {}, locks=1)
        path.append(node)
        return node.page

    def evict(self) -> int:
        node, _ = self._idle.popitem(last=False)
        del node.siblings[node.key]
        node.evicted = True
        return node.page

    def checked_pages(self, holders: Counter[Node]) -> list[int]:
        """All that it has. A node must have a lock for each holder, and be idle without any."""
        nodes = list(self._roots.values())
        for node in nodes:
            nodes += node.children.values()
        assert all(node.locks == holders[node] for node in nodes)
        assert self._idle.keys() == {node for node in nodes if not node.locks}
        return [node.page for node in nodes]

    def _children(self, path: Sequence[Node]) -> dict[bytes, Node]:
        return path[-1].children if path else self._roots


@dataclass(eq=False, slots=True)
class BlockTable:
    """The pages of one running sequence."""

    pages: Ints  # replaced and never changed, because passes in flight hold it too
    cached: list[Node]  # the leading pages, which are in the prefix cache and read-only


class KVCacheManager:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.prefix_cache = PrefixCache()
        # A stack: used pages are reused first, so untouched ones never become resident.
        self._free = list(reversed(range(num_pages)))

    @property
    def available_pages(self) -> int:
        return len(self._free) + self.prefix_cache.evictable_pages

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def acquire(self, prefix: Sequence[Node]) -> BlockTable:
        self.prefix_cache.lock(prefix)
        return BlockTable(array("q", [node.page for node in prefix]), list(prefix))

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Makes the table cover `tokens` positions, if the pool has the pages."""
        missing = self.pages_for(tokens) - len(table.pages)
        if missing > self.available_pages:
            return False
        new = [
            self._free.pop() if self._free else self.prefix_cache.evict() for _ in range(missing)
        ]
        table.pages = table.pages + array("q", new)
        return True

    def borrow(self, count: int) -> Ints:
        """Pages for the pass being built alone. They stay free, since passes run in order."""
        while len(self._free) < count:
            self._free.append(self.prefix_cache.evict())
        return array("q", self._free[len(self._free) - count :])

    def publish(self, table: BlockTable, keys: Sequence[bytes]) -> None:
        """Puts the table's next pages into the cache. Where that has a twin, ours is freed."""
        pages = table.pages[:]
        for index, key in enumerate(keys, start=len(table.cached)):
            cached = self.prefix_cache.extend(table.cached, key, pages[index])
            if cached != pages[index]:
                self._free.append(pages[index])
                pages[index] = cached
        table.pages = pages

    def release(self, table: BlockTable) -> None:
        self.prefix_cache.unlock(table.cached)
        self._free.extend(reversed(table.pages[len(table.cached) :]))

    def clear(self) -> None:
        """Forgets every prefix that no table holds."""
        while self.prefix_cache.evictable_pages:
            self._free.append(self.prefix_cache.evict())

    def check_invariants(self, tables: Collection[BlockTable]) -> None:
        """`tables` are all that are held. Each page must be in exactly one place."""
        private = [page for table in tables for page in table.pages[len(table.cached) :]]
        cached = self.prefix_cache.checked_pages(Counter(n for own in tables for n in own.cached))
        assert sorted(self._free + private + cached) == list(range(self.num_pages))
