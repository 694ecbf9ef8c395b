"""Copies the scheduler's figures to Triton's metrics endpoint."""

import os
from typing import Any

import triton_python_backend_utils as pb_utils

from dllm_backend.scheduler.stats import SchedulerStats

SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600]
GAUGES = {
    "requests_running": "Requests with a sequence in the running batch.",
    "requests_waiting": "Requests held that are not running.",
    "kv_tokens_in_use": "KV pool tokens held by live requests.",
    "kv_tokens_cached": "KV pool tokens held only by the prefix cache.",
    "kv_tokens_total": "The KV pool's size in tokens.",
    "kv_cache_usage_ratio": "The share of the KV pool that live requests hold, from 0 to 1.",
}
COUNTERS = {
    "prompt_tokens_total": "Prompt tokens of admitted requests.",
    "cached_prompt_tokens_total": "Prompt tokens that came from the prefix cache.",
    "generation_tokens_total": "Tokens generated.",
    "forward_passes_total": "Forward passes launched.",
    "preemptions_total": "Sequences sent back to the queue, for KV pages, priority or fairness.",
    "drafts_tried_total": "Guessed canvas states that were run beside a true one.",
    "drafts_accepted_total": "Of those, the ones that were right. Each saves a pass.",
    "kernel_fallbacks_total": "Kernels that failed their check at start-up, and were replaced.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": ("From arrival to the first finished block.", SECONDS),
    "e2e_request_latency_seconds": ("From arrival to the answer.", SECONDS),
    "queue_time_seconds": ("From arrival to admission.", SECONDS),
    "steps_per_block": ("Denoising steps over one canvas.", [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64]),
}
OUTCOMES = (
    "ok", "invalid", "cancelled", "deadline", "queue_full", "shutting_down", "engine_down", "error",
    "paused",
)  # fmt: skip


class Metrics:
    """Once made, for one thread only: two at once crash the server."""

    def __init__(self, stats: SchedulerStats, model: str, version: str) -> None:
        self._stats = stats
        self._families: list[Any] = []
        self._reported: dict[str, int] = {}
        # In a reload two instances live at once. If they shared a series, the old one would free
        # it under the new one.
        labels = {"model": model, "version": version, "load": str(os.getpid())}
        kinds = pb_utils.MetricFamily

        def metrics(texts: dict[str, str], kind: Any) -> dict[str, Any]:
            return {n: self._family(n, texts[n], kind).Metric(labels=labels) for n in texts}

        self._gauges, self._counters = (
            metrics(GAUGES, kinds.GAUGE),
            metrics(COUNTERS, kinds.COUNTER),
        )
        self._histograms = {
            name: self._family(name, text, kinds.HISTOGRAM).Metric(labels=labels, buckets=buckets)
            for name, (text, buckets) in HISTOGRAMS.items()
        }
        requests = self._family("requests_total", "Requests by how they ended.", kinds.COUNTER)
        self._outcomes = {
            name: requests.Metric(labels=labels | {"outcome": name}) for name in OUTCOMES
        }

    def report(self) -> None:
        stats = self._stats
        for name, gauge in self._gauges.items():
            if self._change(name, getattr(stats, name)):
                gauge.set(self._reported[name])
        for name, counter in self._counters.items():
            if change := self._change(name, getattr(stats, name)):
                counter.increment(change)
        for name, counter in self._outcomes.items():
            if change := self._change(name, stats.outcomes[name]):
                counter.increment(change)
        for _ in range(len(stats.observations)):
            name, value = stats.observations.popleft()
            self._histograms[name].observe(value)

    def close(self) -> None:
        # Triton wants each metric deleted before its family.
        for held in (self._gauges, self._counters, self._histograms, self._outcomes):
            held.clear()
        self._families.clear()

    def _family(self, name: str, description: str, kind: Any) -> Any:
        family = pb_utils.MetricFamily(name=f"dllm_{name}", description=description, kind=kind)
        self._families.append(family)
        return family

    def _change(self, name: str, value: int) -> int:
        change = value - self._reported.get(name, 0)
        self._reported[name] = value
        return change
