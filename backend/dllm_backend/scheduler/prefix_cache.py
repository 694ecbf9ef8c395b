"""A radix tree over pages: each node is one page, and its path spells the tokens before it."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass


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
