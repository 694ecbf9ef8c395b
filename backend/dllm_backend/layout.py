"""Attention layouts: which positions see which, and so which keys and values can be kept."""

from dataclasses import dataclass
from typing import ClassVar, Literal

ENDLESS_BLOCK = 1 << 30
ApproximateCache = Literal["none", "prefix", "dual"]


@dataclass(frozen=True, slots=True)
class Layout:
    """How a family attends. Families declare one; nothing else knows them by name."""

    context: Literal["grid", "causal", "full"]
    shift: bool = False  # row p - 1 predicts position p
    two_way_canvas: bool = False  # the canvas sees all of itself, whatever the context does
    grid_ends_with_prompt: bool = False
    seeds_first_slot: bool = False  # a pass of its own fills it, from the row before the canvas
    speculates: bool = False  # a canvas's first pass looks both ways, and is not shifted
    approximate_cache: ApproximateCache = "none"  # the server's choice, for full attention

    def pattern(
        self, width: int, prompt_length: int, output_length: int, sealed: int = 0
    ) -> "AttentionPattern":
        """Under full attention, the first `sealed` tokens see only each other."""
        if self.context == "full":
            offset, end = -sealed % ENDLESS_BLOCK, prompt_length + output_length
            return FullAttention(self, width, ENDLESS_BLOCK, offset, end)
        offset = -prompt_length % width if self.grid_ends_with_prompt else 0
        return AttentionPattern(self, width, width if self.context == "grid" else 1, offset)

    @property
    def lookback(self) -> int:
        """Rows before a canvas whose logits it needs."""
        return int(self.shift or self.seeds_first_slot)


@dataclass(frozen=True, slots=True)
class AttentionPattern:
    """A layout applied to one sequence.

    A position sees everything up to the end of its block. Causal attention has blocks of one.
    """

    keeps_context: ClassVar[bool] = True  # finished blocks' keys and values stay exact

    layout: Layout
    width: int  # of a canvas
    block: int
    offset: int  # blocks start where (position + offset) % block == 0

    def floor(self, position: int) -> int:
        start = position - (position + self.offset) % self.block
        return start if start > 0 else 0  # in this hot spot, max() would double the cost

    def ceil(self, position: int) -> int:
        return position + -(position + self.offset) % self.block

    def chunk_end(self, start: int, rows: int) -> int:
        """Of a prefill chunk that has a budget of so many rows."""
        return self.floor(start + rows)

    @property
    def sealed(self) -> int:
        """The length of a first block that is wider than a canvas, and can't be split."""
        return 0

    def last_boundary(self, position: int) -> int:
        """The last place up to `position` where a canvas may start or end."""
        return self.floor(position)

    def canvas_end(self, length: int, at_least: int = 0) -> int:
        """Of the canvas after `length` known tokens, widened to hold `at_least` new ones."""
        end = self.floor(length) + self.width  # on a boundary, since a width is whole blocks
        return end if end >= length + at_least else self.ceil(length + at_least)

    def view_end(self, canvas_end: int) -> int:
        """The end of the answer's positions that a canvas attends to."""
        return canvas_end

    def first_row(self, canvas_start: int) -> int:
        """The first row that every pass over this canvas has to compute."""
        start, needed = self.floor(canvas_start), canvas_start - self.layout.lookback
        return needed if 0 <= needed < start else start

    def later_rows(self, start: int, end: int, end_row: int) -> tuple[int, int] | None:
        """The rows of a canvas's passes after its first, if those leave stale keys in place."""
        return None

    def kept(self, canvas_start: int, unchanged_slots: int) -> int:
        """The end of the rows whose keys and values are exact after a canvas's last pass."""
        return self.floor(canvas_start + (0 if self.layout.two_way_canvas else unchanged_slots))

    @property
    def unseen_slots(self) -> int:
        """1 if a canvas's last slot needs no row, because no slot is predicted from it."""
        return int(self.block == 1 and self.layout.shift and not self.layout.two_way_canvas)

    @property
    def block_rows(self) -> int:
        """The rows that a further canvas adds to a pass."""
        return self.width + self.layout.lookback


@dataclass(frozen=True, slots=True)
class FullAttention(AttentionPattern):
    """One block that never ends, so every pass runs to the answer's end.

    Nothing can be kept, except a sealed block before it.
    """

    keeps_context: ClassVar[bool] = False

    answer_end: int

    def chunk_end(self, start: int, rows: int) -> int:
        return self.sealed if rows else start

    @property
    def sealed(self) -> int:
        return -self.offset % self.block

    def last_boundary(self, position: int) -> int:
        return position

    def canvas_end(self, length: int, at_least: int = 0) -> int:
        return min(length + max(self.width, at_least), self.answer_end)

    def view_end(self, canvas_end: int) -> int:
        return self.answer_end

    def later_rows(self, start: int, end: int, end_row: int) -> tuple[int, int] | None:
        """Fast-dLLM's caches: `prefix` keeps what precedes the canvas, and `dual` all around it."""
        cache = self.layout.approximate_cache
        if cache == "none":
            return None
        return max(0, start - self.layout.lookback), end if cache == "dual" else end_row

    @property
    def block_rows(self) -> int:
        return 0
