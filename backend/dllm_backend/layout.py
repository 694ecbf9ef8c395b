"""Attention layouts: which positions see which, and so which keys and values can be kept."""

from dataclasses import dataclass
from typing import Literal

ENDLESS_BLOCK = 1 << 30


@dataclass(frozen=True, slots=True)
class Layout:
    """How a family attends. Families declare one; nothing else knows them by name."""

    context: Literal["grid", "causal", "full"]
    shift: bool = False  # row p - 1 predicts position p
    two_way_canvas: bool = False  # the canvas sees all of itself, whatever the context does
    grid_ends_with_prompt: bool = False
    seeds_first_slot: bool = False  # a pass of its own fills it, from the row before the canvas
    drafts: bool = False  # a canvas's first pass looks both ways, and is not shifted

    def frame(self, width: int, prompt_length: int, output_length: int) -> "Frame":
        return Frame(
            self,
            width,
            block={"grid": width, "causal": 1, "full": ENDLESS_BLOCK}[self.context],
            offset=-prompt_length % width if self.grid_ends_with_prompt else 0,
            horizon=prompt_length + output_length if self.context == "full" else 0,
        )

    @property
    def lookback(self) -> int:
        """Rows before a canvas whose logits it needs."""
        return int(self.shift or self.seeds_first_slot)


@dataclass(frozen=True, slots=True)
class Frame:
    """A layout applied to one sequence.

    A position sees everything up to the end of its block. Causal attention is a block of one,
    and full attention is a block that never ends, of which nothing can be kept.
    """

    layout: Layout
    width: int  # of a canvas
    block: int
    offset: int  # blocks start where (position + offset) % block == 0
    horizon: int  # under full attention, the answer's end: every pass runs that far

    def floor(self, position: int) -> int:
        start = position - (position + self.offset) % self.block
        return start if start > 0 else 0  # in this hot spot, max() would double the cost

    def ceil(self, position: int) -> int:
        return position + -(position + self.offset) % self.block

    def last_boundary(self, position: int) -> int:
        """The last place up to `position` where a canvas may start or end."""
        return position if self.horizon else self.floor(position)

    def canvas_end(self, length: int, at_least: int = 0) -> int:
        """Of the canvas after `length` known tokens, widened to hold `at_least` new ones."""
        if self.horizon:
            return min(length + max(self.width, at_least), self.horizon)
        end = self.floor(length) + self.width  # on a boundary, since a width is whole blocks
        return end if end >= length + at_least else self.ceil(length + at_least)

    def first_row(self, canvas_start: int) -> int:
        """The first row that every pass over this canvas has to compute."""
        start, needed = self.floor(canvas_start), canvas_start - self.layout.lookback
        return needed if 0 <= needed < start else start

    def last_row(self, canvas_end: int) -> int:
        """The end of the rows of a pass over this canvas."""
        layout = self.layout
        last_slot_is_unseen = self.block == 1 and layout.shift and not layout.two_way_canvas
        return self.horizon or canvas_end - last_slot_is_unseen

    def kept(self, canvas_start: int, slots_fed_final: int) -> int:
        """The end of the rows whose keys and values are exact after a pass."""
        return self.floor(canvas_start + (0 if self.layout.two_way_canvas else slots_fed_final))
