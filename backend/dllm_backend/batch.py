"""What the scheduler and a worker say to each other. Plain Python values, no tensors."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dllm_backend.layout import Frame
from dllm_backend.request import Generation, Sample, TokenLogprob


@dataclass(slots=True)
class Canvas:
    """The slots being denoised, as of one step. Never changed once made: a pass makes a new one.

    It holds all that an algorithm knows, so a sequence can be preempted or retried at any step.
    """

    start: int
    tokens: list[int]
    open: list[bool]  # by position, because a prompt may contain the mask id
    step: int = 0
    final: int = 0  # leading slots that are finished; 0 until the canvas is
    state: Any = None  # the algorithm's own


@dataclass(slots=True)
class CanvasSpec:
    """What stays the same for all passes over one canvas."""

    sample: Sample
    generation: Generation
    seed: list[int]  # the opening tokens
    pinned: list[bool]  # slots that are fed their seed at every step, the prompt's tail included
    max_steps: int
    suffix: list[int]  # under full attention, the rows after the canvas


@dataclass(slots=True)
class Segment:
    """One sequence's rows in a pass: `tokens` from position `start`, then its canvas, if any."""

    start: int
    end: int
    tokens: list[int]
    pages: tuple[int, ...]
    frame: Frame
    spec: CanvasSpec | None = None
    canvas: Canvas | None = None
    # The index of a segment in the previous batch, whose unread result replaces `canvas`.
    placeholder: int | None = None
    pooled: bool = False

    @property
    def is_draft(self) -> bool:
        return self.frame.layout.drafts and self.canvas is not None and self.canvas.step == 0


@dataclass(slots=True)
class Outcome:
    """What a pass did for one segment."""

    canvas: Canvas | None = None
    slots_fed_final: int = 0  # leading slots that went in with their final tokens
    finite: bool = True
    logprobs: dict[int, TokenLogprob] = field(default_factory=dict)  # by slot
    pooled: NDArray[np.float32] | None = None  # [2, hidden]: the rows' sum, and the last row


@dataclass(frozen=True, slots=True)
class Capacity:
    """A worker's sizes, with every automatic setting resolved."""

    num_pages: int
    page_size: int
    max_model_len: int
    max_batch_tokens: int
    chunked_prefill_size: int
    overlap: bool
    mask_token_id: int | None
    has_one_width: bool = False
    embeds: bool = True

    @property
    def total_tokens(self) -> int:
        return self.num_pages * self.page_size

    def within(self, tokens: int) -> "Capacity":
        pages = min(self.num_pages, tokens // self.page_size)
        longest = min(self.max_model_len, pages * self.page_size)
        return replace(self, num_pages=pages, max_model_len=longest)


class Worker(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    @property
    def death(self) -> Future[str]:
        """Gets the cause if the worker fails for good. Its passes may then never end."""

    def submit(self, batch: list[Segment]) -> Future[list[Outcome]]:
        """Starts one forward pass. Passes run in the order of submission, two at most unread."""
