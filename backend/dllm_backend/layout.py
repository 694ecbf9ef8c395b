"""Attention layouts: which positions see which, and so which keys and values can be kept."""

from dataclasses import dataclass
from typing import Literal

ENDLESS_BLOCK = 1 << 30


@dataclass(frozen=True, slots=True)
class Frame:
    """A layout applied to one sequence.

    A position sees everything up to the end of its block. Causal attention is a block of one,
    and full attention is a block that never ends, of which nothing can be kept.
    """

    width: int  # of a canvas
    block: int
    offset: int = 0  # blocks start where (position + offset) % block == 0
    shift: int = 0  # row p - shift predicts position p
    two_way_canvas: bool = False  # the canvas sees all of itself, whatever the blocks are
    horizon: int = 0  # every pass runs at least to this position

    def floor(self, position: int) -> int:
        return max(0, position - (position + self.offset) % self.block)

    def ceil(self, position: int) -> int:
        return position + -(position + self.offset) % self.block

    def canvas_start(self, length: int) -> int:
        """Where the canvas after `length` known tokens starts: on a grid, before their end."""
        return length if self.block == ENDLESS_BLOCK else self.floor(length)

    def first_row(self, canvas_start: int) -> int:
        """The first row that every pass over this canvas has to compute."""
        return max(0, min(self.floor(canvas_start), canvas_start - self.shift))

    def last_row(self, canvas_end: int) -> int:
        """The end of the rows of a pass over this canvas."""
        last_slot_is_unseen = self.block == 1 and not self.two_way_canvas
        return max(self.horizon, canvas_end - self.shift * last_slot_is_unseen)

    def kept(self, canvas_start: int, slots_fed_final: int) -> int:
        """The end of the rows whose keys and values are exact after a pass."""
        return self.floor(canvas_start + (0 if self.two_way_canvas else slots_fed_final))


@dataclass(frozen=True, slots=True)
class Layout:
    """How a family attends. Families declare one; nothing else knows them by name."""

    context: Literal["grid", "causal", "full"]
    shift: bool = False
    two_way_canvas: bool = False
    grid_ends_with_prompt: bool = False

    def frame(self, width: int, prompt_length: int, output_length: int) -> Frame:
        return Frame(
            width=width,
            block={"grid": width, "causal": 1, "full": ENDLESS_BLOCK}[self.context],
            offset=-prompt_length % width if self.grid_ends_with_prompt else 0,
            shift=int(self.shift),
            two_way_canvas=self.two_way_canvas,
            horizon=prompt_length + output_length if self.context == "full" else 0,
        )
