"""What a request bars from its slots, applied to the logits before any algorithm sees them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dllm_backend.batch import CanvasSpec
from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.workers.logprobs import padded_ids


def restrict(
    logits: Tensor, specs: Sequence[CanvasSpec], canvas: Indices, positions: Indices
) -> None:
    """`diffusion_constrained` and `min_tokens`. `canvas` and `positions` go with logits' rows."""
    generations, device = [spec.generation for spec in specs], logits.device
    if any(generation.allowed_token_ids for generation in generations):
        allowed = [generation.allowed_token_ids for generation in generations]
        host_rows = np.flatnonzero(np.array(list(map(len, allowed)))[canvas])
        rows = to_device(host_rows, device)
        ids = to_device(padded_ids(allowed)[canvas[host_rows]], device)
        kept = logits[rows[:, None], ids]
        logits.index_fill_(0, rows, -torch.inf)
        logits[rows[:, None], ids] = kept
    if any(generation.min_tokens for generation in generations):
        stops = [sorted(g.stop_token_ids) if g.min_tokens else [] for g in generations]
        first_free = np.array([len(s.sample.prompt) + s.generation.min_tokens for s in specs])
        has_stops = np.array(list(map(len, stops))) > 0
        host_rows = np.flatnonzero((positions < first_free[canvas]) & has_stops[canvas])
        barred = host_rows[:, None] * logits.shape[1] + padded_ids(stops)[canvas[host_rows]]
        logits.view(-1).index_fill_(0, to_device(barred.ravel(), device), -torch.inf)
