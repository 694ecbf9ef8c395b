"""Runs our passes as SGLang batches, an entry a block."""

import logging
import tempfile
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dllm_backend.errors import StartupError, report_death
from dllm_backend.kernels.target import Precision
from dllm_backend.kernels.transfer import to_device
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import ModelInput
from dllm_backend.settings import Settings
from dllm_backend.workers import memory, tables
from dllm_backend.workers.memory import resolve_limits
from dllm_backend.workers.ranks.followers import Followers
from dllm_backend.workers.runner import make_kernels, make_vocabulary
from dllm_backend.workers.sglang.launch import check_support, max_entries, plan_launch
from dllm_backend.workers.sglang.rank import Entries, Rank

logger = logging.getLogger(__name__)

FOLLOWER = "dllm_backend.workers.sglang.follower"
CPU_POOL_TOKENS = 1 << 15  # SGLang fills its pool at the start, so all of it is resident


class SglangRunner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        info: ModelInfo,
        settings: Settings,
        precision: Precision,
        death: Future[str],
    ) -> None:
        config = check_support(info, precision)
        self.device, self._death, self._width = precision.device, death, info.block_size
        self.pool: list[Tensor] = []  # SGLang has its own
        self._is_parallel = settings.tensor_parallel_size > 1
        kv_heads = max(1, config.kv_heads // settings.tensor_parallel_size)
        token_bytes = 2 * config.layers * kv_heads * config.head_dim * precision.dtype.itemsize
        limits = resolve_limits(info, settings, self.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        # SGLang has its own kernels for the forward pass. Ours make the decision.
        self.kernels = make_kernels(checkpoint, settings, precision, limits)
        self.vocabulary = make_vocabulary(info, self.kernels)
        self._max_entries = max_entries(limits, self._width)
        if self.device.type == "cpu" and not settings.max_total_tokens:
            limits = limits.within(CPU_POOL_TOKENS)
        # SGLang loads the weights only once it knows the pool's size, and projects every row.
        free = memory.usable_memory(self.device, settings) - _weight_bytes(checkpoint, settings)
        logit_rows = self._max_entries * self._width + memory.max_scored_rows(info, limits)
        step = memory.estimate_step(info, limits, logit_rows)
        step += tables.planned_bytes(limits, self.vocabulary)
        plan = memory.MemoryPlan(self.device, free, step, token_bytes).fit_pool(limits, settings)

        with tempfile.TemporaryDirectory(prefix="dllm_sglang_") as scratch:
            launch = plan_launch(checkpoint, info, settings, precision, plan, Path(scratch))
            self._followers = Followers(FOLLOWER, settings.tensor_parallel_size, death)
            self._followers.send(launch)
            try:
                self._rank = Rank(launch, 0)
            except Exception as error:
                raise StartupError(f"SGLang could not start: {error!r}") from error
            plan = plan.within(self._rank.pool_tokens)
            self.capacity = replace(plan, has_one_width=True, embeds=False, takes_drafts=False)
            self.blocks_share_a_pass = self.prove_sharing()
        if not self.blocks_share_a_pass:
            logger.warning("with this attention backend, a request gets one block a forward pass")

    def run(self, inputs: ModelInput, scored: Tensor) -> tuple[Tensor, None]:
        rows, tokens = inputs.context.rows, inputs.tokens
        first = np.arange(0, len(rows.positions), self._width)
        positions = np.minimum(np.arange(rows.ends.max()), rows.ends[:, None] - 1)
        slots = rows.slots(np.arange(len(rows.ends))[:, None], positions)
        entries = Entries(slots, rows.segment[first], rows.positions[first], self._width)
        if not self.blocks_share_a_pass:
            return self._block_by_block(entries, tokens)[scored], None
        if len(first) > self._max_entries:
            return self._in_pieces(entries, tokens, scored), None
        if self.device.type == "cpu":
            return self._together(replace(entries, scored=scored.numpy()), tokens).float(), None
        return self._together(entries, tokens)[scored].float(), None

    @torch.inference_mode()
    def prove_sharing(self) -> bool:
        """Whether a block sees the keys that the block before it stores in the same pass."""
        width = self._width
        if min(self.capacity.max_batch_tokens, self.capacity.max_model_len) < 2 * width:
            return False
        entries = Entries(np.arange(2 * width)[None], np.zeros(2, int), np.array([0, width]), width)
        tokens = torch.arange(2 * width, device=self.device) * 37 % self.vocabulary.size
        self._block_by_block(entries, tokens.flip(0))  # leaves the wrong keys behind
        second = replace(entries, sequence=entries.sequence[1:], starts=entries.starts[1:])
        stale = self._together(second, tokens[width:]).clone()
        together = self._together(entries, tokens)[width:].clone()
        apart = self._block_by_block(entries, tokens)[width:]
        # Rounding differs with the batch, so the yardstick is what stale keys do.
        return bool((together - apart).norm() < 0.2 * (stale - apart).norm())

    def _in_pieces(self, entries: Entries, tokens: Tensor, scored: Tensor) -> Tensor:
        """In order, so that each block finds the keys of those before it."""
        logits = torch.empty(len(scored), self.vocabulary.size, device=self.device)
        for first in range(0, len(entries.starts), self._max_entries):
            own = slice(first, first + self._max_entries)
            part = replace(entries, sequence=entries.sequence[own], starts=entries.starts[own])
            result = self._together(part, tokens.view(-1, self._width)[own].flatten())
            # A later piece writes over the rows that belong to it.
            within = scored - first * self._width
            picked = result[within.clamp(0, len(result) - 1)]
            torch.where(within[:, None] >= 0, picked.float(), logits, out=logits)
        return logits

    def _block_by_block(self, entries: Entries, tokens: Tensor) -> Tensor:
        sequence, blocks = entries.sequence, tokens.view(-1, self._width)
        depth = np.arange(len(sequence)) - np.searchsorted(sequence, sequence)
        logits = torch.empty(*blocks.shape, self.vocabulary.size, device=self.device)
        for level in range(depth.max() + 1):
            chosen = np.flatnonzero(depth == level)
            part = replace(entries, sequence=sequence[chosen], starts=entries.starts[chosen])
            index = to_device(chosen, self.device)
            result = self._together(part, blocks[index].flatten())
            logits[index] = result.float().unflatten(0, (-1, self._width))
        return logits.flatten(0, 1)

    def _together(self, entries: Entries, tokens: Tensor) -> Tensor:
        try:
            self._followers.send(entries)
            return self._rank.forward(entries, tokens)
        except Exception as error:
            if self._is_parallel:  # the ranks are out of step now
                report_death(self._death, f"a tensor-parallel pass failed: {error!r}")
            raise


def _weight_bytes(checkpoint: Checkpoint, settings: Settings) -> int:
    """On one rank, roughly. SGLang shrinks the pool if they turn out larger."""
    stored = checkpoint.weight_files().nbytes
    return stored // settings.tensor_parallel_size // (2 if settings.quantization == "fp8" else 1)
