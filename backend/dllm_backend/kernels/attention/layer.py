"""One layer's attention: it rotates queries and keys, stores keys and values, and attends."""

from collections.abc import Callable
from ctypes import CDLL
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.attention.bucketed import BucketedAttention
from dllm_backend.kernels.attention.context import (
    KVContext,
    Rows,
    Tiling,
    num_slots,
    pad_rows,
    sample_rows,
)
from dllm_backend.kernels.cpu import calls as in_c
from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels
from dllm_backend.kernels.target import Target
from dllm_backend.kernels.transfer import to_device

PROMPT_ROWS = 512  # on a GPU, passes with more rows are a class of their own
STAGES = 5, 3  # of the Triton kernel's pipeline. With five, it loads keys while it multiplies.
WGMMA_LANES = 64  # the fewest that Hopper's asynchronous matmul takes
LANE_VALUES = 8192  # what a program's registers hold without it


@dataclass(frozen=True, slots=True)
class Rotation:
    """The rotary embedding of one pass's rows. Element i of a head is paired with i + pairs."""

    cos: Tensor  # float32 [rows, pairs]
    sin: Tensor
    query_scale: Tensor | None = None  # [rows, 1, 1]

    def scale_(self, q: Tensor) -> Tensor:
        return q if self.query_scale is None else q.mul_(self.query_scale)


AttentionKernel = Callable[[int, Tensor, Rotation, KVContext], Tensor]


@dataclass(frozen=True, slots=True)
class Heads:
    heads: int
    kv_heads: int
    size: int
    rotary_pairs: int
    scale: float
    window: int = 0  # how far back a row sees, if not to the start
    gain: Tensor | None = None  # [heads + kv_heads, size], for a norm of queries and keys
    eps: float = 0.0
    # Normed values have no gain. With "normed keys" the layer has no values of its own.
    values: Literal["raw", "normed", "normed keys"] = "raw"

    def tiling(self, target: Target) -> Tiling:
        padded_size = 1 << (self.size - 1).bit_length()
        lanes = min(WGMMA_LANES, max(16, LANE_VALUES // padded_size))
        if target.capability[0] == 9 and target.dtype.itemsize == 2:
            lanes = WGMMA_LANES
        return Tiling(lanes, min(lanes, self.heads // self.kv_heads), self.window)

    def __str__(self) -> str:
        norm = "" if self.gain is None else ", norm"
        window = f", window {self.window}" if self.window else ""
        sizes = f"{self.heads} heads of {self.size} on {self.kv_heads}, {self.rotary_pairs} pairs"
        return f"{sizes}{norm}{window}, {self.values} values"


class Attention(Operation[AttentionKernel]):
    kind = "attention"
    is_sliced = True

    def __init__(self, kernels: Kernels, layer: int, heads: Heads) -> None:
        self._layer, self._heads = layer, heads
        super().__init__(kernels, str(heads), [PROMPT_ROWS] if kernels.target.is_gpu else [])

    def __call__(self, qkv: Tensor, rotation: Rotation, context: KVContext) -> Tensor:
        """[rows, queries, keys and values, size], which it changes -> [rows, heads * size]."""
        if self._heads.window:
            context = context.sliding()
        return self.kernel(qkv.shape[0])(self._layer, qkv, rotation, context)

    def candidates(self, max_rows: int) -> list[Candidate[AttentionKernel]]:
        target, heads = self.target, self._heads
        found: list[Candidate[AttentionKernel]] = []
        if c := target.c_for_activations:
            found.append(Candidate.of("C", partial(_in_c, c, heads)))
        for stages in STAGES if target.has_triton else ():
            found.append(Candidate.of(f"Triton {stages}", partial(_in_triton, stages, heads)))
        return [*found, Candidate.of(PLAIN, partial(_plain, heads), can_be_captured=False)]

    def trials(self, max_rows: int) -> list[Trial[AttentionKernel]]:
        """The contexts are long enough for their keys to be split between programs or threads."""
        if not self.target.is_gpu:
            passes = [([300], [304]), ([0, 131, 7], [37, 135, 8])]
        elif max_rows <= PROMPT_ROWS:
            passes = [([1300, 131, 0], [1304, 139, min(max_rows, 69)])]
        else:
            passes = [([64], [64 + min(max_rows, 2048) - 3]), ([252] * 128, [260] * 128)]
        page_size = self.target.page_size
        return [self._trial(sample_rows(*bounds, 4, page_size)) for bounds in passes]

    def _trial(self, rows: Rows) -> Trial[AttentionKernel]:
        heads, device = self._heads, self.target.device
        count = len(rows.positions)
        padded = (
            pad_rows(rows, 3, heads.tiling(self.target), device) if self.target.is_gpu else None
        )
        total = len(padded.slots) if padded else count
        value_heads = 0 if heads.values == "normed keys" else heads.kv_heads
        qkv = self.noise(total, heads.heads + heads.kv_heads + value_heads, heads.size)
        angles = self.noise(total, heads.rotary_pairs, dtype=torch.float32)
        # Scores of about 1, whatever the scale and the gains. A sharper softmax would magnify the
        # rounding of 16-bit inputs, which is no fault of a kernel's.
        spread = heads.scale * heads.size**0.5
        if heads.gain is not None:
            query, key = heads.gain[[0, -1]].float().square()
            spread *= float((query * key.clamp(min=1)).mean().sqrt())
        query_scale = angles.new_full([total, 1, 1], 1 / max(1.0, spread))
        rotation = Rotation(angles.cos(), angles.sin(), query_scale)
        pool = self.noise(num_slots(rows), 2 * heads.kv_heads, heads.size)
        written = to_device(rows.slots(rows.segment, rows.positions), device)
        pool[written] = torch.nan  # so that a kernel which does not store them is found out
        context = KVContext(rows, [pool], padded)
        reference_context = KVContext(rows, [pool.to(torch.float32, copy=True)], padded)

        def run(kernel: AttentionKernel, qkv: Tensor, context: KVContext) -> list[Tensor]:
            out = kernel(0, qkv.clone(), rotation, context)
            # Segments are compared apart: a long context's outputs are small, being averages,
            # so a short one's large outputs would hide their errors.
            by_segment = out.tensor_split(rows.first_rows[1:3].tolist())
            return [*by_segment, *context.pool[0].index_select(0, written).chunk(2, 1)]

        exact = replace(heads, gain=None if heads.gain is None else heads.gain.float())
        return Trial(
            lambda kernel: run(kernel, qkv, context),
            lambda: run(partial(_plain, exact), qkv.float(), reference_context),
        )


def _in_c(
    c: CDLL, heads: Heads, layer: int, qkv: Tensor, rotation: Rotation, context: KVContext
) -> Tensor:
    qkv = with_values(qkv, heads.kv_heads, heads.values, heads.eps)
    rotated = qkv[:, : heads.heads + heads.kv_heads]
    in_c.rotate_(c, rotated, rotation.cos, rotation.sin, heads.gain, heads.eps)
    attend = context.plan(c, lambda: in_c.PagedAttention(c, context.rows, context.pool))
    q, kv = qkv.tensor_split([heads.heads], 1)
    return attend(layer, rotation.scale_(q), kv, heads.scale, heads.window)


def _in_triton(
    stages: int, heads: Heads, layer: int, qkv: Tensor, rotation: Rotation, context: KVContext
) -> Tensor:
    from dllm_backend.kernels.cuda.attention import attend
    from dllm_backend.kernels.cuda.rowwise import rotate_

    pool, rows = context.pool[layer], context.padded
    assert rows
    rotate_(qkv, rotation.cos, rotation.sin, heads.gain, heads.eps, heads.values, pool, rows.slots)
    q = rotation.scale_(qkv[:, : heads.heads])
    return attend(q, pool, rows, heads.scale, heads.window, stages)


def _plain(heads: Heads, layer: int, qkv: Tensor, rotation: Rotation, context: KVContext) -> Tensor:
    qkv = with_values(qkv, heads.kv_heads, heads.values, heads.eps)
    rotated = qkv[:, : heads.heads + heads.kv_heads]
    plain_rotate_(rotated, rotation.cos, rotation.sin, heads.gain, heads.eps)
    attend = context.plan(
        BucketedAttention, lambda: BucketedAttention(context.rows, context.pool, context.padded)
    )
    q, kv = qkv.tensor_split([heads.heads], 1)
    return attend(layer, rotation.scale_(q), kv, heads.scale, heads.window)


def with_values(qkv: Tensor, kv_heads: int, values: str, eps: float) -> Tensor:
    if values == "raw":
        return qkv
    normed = F.rms_norm(qkv[:, -kv_heads:], qkv.shape[-1:], eps=eps)
    return torch.cat([qkv[:, :-kv_heads] if values == "normed" else qkv, normed], 1)


def plain_rotate_(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> None:
    """Normalizes each head of x, [rows, heads, size], if there is a weight, and rotates it."""
    if weight is not None:
        torch.mul(F.rms_norm(x, x.shape[-1:], eps=eps), weight, out=x)
    cos, sin, rotated = cos[:, None], sin[:, None], x[..., : 2 * cos.shape[1]]
    first, second = rotated.chunk(2, -1)
    rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
