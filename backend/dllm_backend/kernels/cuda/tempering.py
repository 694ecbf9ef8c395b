"""The cap on logits, and a softmax with its entropy and a draw. `kernels/tempering.py` has more."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.cuda.sampling import MIN_SCALED, TILE, WARPS, exponential


@triton.jit(do_not_specialize=["cap"])
def softcap_kernel(logits: tl.tensor, cap: float, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    place = logits + tl.program_id(0).to(tl.int64) * SIZE + ids
    x = tl.load(place, ids < SIZE)
    small = tl.exp(tl.abs(x) * (-2 / cap))
    tl.store(place, tl.where(x < 0, -cap, cap) * (1 - small) / (1 + small), ids < SIZE)


@torch.library.custom_op("dllm::softcap_", mutates_args=["logits"])
def softcap_(cap: float, logits: Tensor) -> None:
    assert logits.is_contiguous()
    rows, size = logits.shape
    softcap_kernel[rows, triton.cdiv(size, TILE)](logits, cap, size, TILE, num_warps=8)


@triton.jit
def _weigh(lowered: tl.tensor, sharpness: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each token's weight, and its exponent. Both are 0 for one that is out of reach."""
    scaled = lowered * sharpness
    is_out = scaled < MIN_SCALED
    return tl.where(is_out, 0.0, tl.exp(scaled)), tl.where(is_out, 0.0, scaled)


@triton.jit
def tempering_kernel(
    logits: tl.tensor,
    bests: tl.tensor,
    temperatures: tl.tensor,
    keys: tl.tensor,
    drawn: tl.tensor,
    entropy: tl.tensor,
    probabilities: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * SIZE
    best, key = tl.load(bests + row), tl.load(keys + row)
    sharpness = 1 / tl.load(temperatures + 2 * row)
    draw_sharpness = 1 / tl.load(temperatures + 2 * row + 1)
    mass, moment = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    top, token = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.int32)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        ids = start + tl.arange(0, TILE)
        lowered = tl.load(logits + ids, ids < SIZE, float("-inf")) - best
        weight, exponent = _weigh(lowered, sharpness)
        mass, moment = mass + weight, moment + weight * exponent
        score = _weigh(lowered, draw_sharpness)[0] / exponential(key, ids)
        token, top = tl.where(score > top, ids, token), tl.where(score > top, score, top)
    total = tl.sum(mass, 0)
    tl.store(drawn + row, tl.min(tl.where(top == tl.max(top, 0), token, SIZE), 0))
    tl.store(entropy + row, tl.log(total) - tl.sum(moment, 0) / total)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        ids = start + tl.arange(0, TILE)
        weight = _weigh(tl.load(logits + ids, ids < SIZE, 0.0) - best, sharpness)[0]
        tl.store(probabilities + row * SIZE + ids, weight / total, ids < SIZE)


@torch.library.custom_op("dllm::temper", mutates_args=["drawn", "entropy", "probabilities"])
def temper_into(
    logits: Tensor,
    best: Tensor,
    temperatures: Tensor,
    keys: Tensor,
    drawn: Tensor,
    entropy: Tensor,
    probabilities: Tensor,
) -> None:
    rows, size = logits.shape
    tensors = logits, best, temperatures, keys, drawn, entropy, probabilities
    tempering_kernel[(rows,)](*tensors, size, TILE, num_warps=WARPS)


def temper(
    dtype: torch.dtype, logits: Tensor, best: Tensor, temperatures: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    drawn, entropy = torch.empty_like(keys, dtype=torch.long), torch.empty_like(best)
    results = drawn, entropy, torch.empty_like(logits, dtype=dtype)
    temper_into(logits, best, temperatures, keys, *results)
    return results
