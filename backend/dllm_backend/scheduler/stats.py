"""The scheduler's running figures. It writes them, and any thread may read them."""

from collections import Counter, deque
from dataclasses import dataclass, field


@dataclass(slots=True)
class SchedulerStats:
    kv_tokens_total: int
    kernel_fallbacks_total: int
    requests_running: int = 0
    requests_waiting: int = 0
    kv_tokens_in_use: int = 0
    kv_tokens_cached: int = 0
    window_usage_ratio: float = 0.0  # of the pool of sliding layers, if they have one
    prompt_tokens_total: int = 0
    cached_prompt_tokens_total: int = 0
    generation_tokens_total: int = 0
    forward_passes_total: int = 0
    preemptions_total: int = 0
    drafts_tried_total: int = 0
    drafts_accepted_total: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    # (histogram, value) pairs for a reader to pop; bounded, in case there is none.
    observations: deque[tuple[str, float]] = field(default_factory=lambda: deque(maxlen=1 << 16))

    @property
    def kv_cache_usage_ratio(self) -> float:
        return max(self.kv_tokens_in_use / self.kv_tokens_total, self.window_usage_ratio)


@dataclass(slots=True)
class Pace:
    """Sums over some passes, for the tuners."""

    steps: float = 0.0
    seconds: float = 0.0

    @property
    def steps_per_s(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0
