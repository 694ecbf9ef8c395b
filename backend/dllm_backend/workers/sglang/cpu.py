"""What SGLang needs in order to run on a plain CPU. With CUDA present, it does nothing."""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def share_cores(ranks: int) -> None:
    """SGLang wants a NUMA node for each rank, unless it is told which cores each one gets."""
    if ranks > 1 and not torch.cuda.is_available():
        cores = sorted(os.sched_getaffinity(0))
        shares = (",".join(map(str, cores[rank::ranks] or cores)) for rank in range(ranks))
        os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(shares))
        torch.set_num_threads(max(1, len(cores) // ranks))


@cache
def adapt() -> None:
    """Call it before importing sglang, in every process."""
    if torch.cuda.is_available():
        return
    # PyPI's torchvision can't load its operators beside a CPU build of torch.
    for name in ("nms", "qnms"):
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        if torch.version.cuda is None and not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", schema)
    if importlib.util.find_spec("vllm") is None:
        operators: Any = ModuleType("vllm._custom_ops")
        operators.rotary_embedding = None  # imported, and never called
        sys.modules |= {"vllm": ModuleType("vllm"), "vllm._custom_ops": operators}

    from sglang.srt.layers.moe import fused_moe_native

    unscaled = fused_moe_native.moe_forward_native

    def scaled(layer: Any, x: Any, routing: Any, config: Any) -> Any:
        # Its CPU path forgets this factor, and LLaDA2's logits are then silently wrong.
        return unscaled(layer, x, routing, config) * (config.routed_scaling_factor or 1.0)

    fused_moe_native.moe_forward_native = scaled


def trim(runner: Any, scored: Callable[[], Tensor | None]) -> bool:
    """Spares a runner on a CPU the rows that nobody reads. Returns whether it did."""
    if runner.device != "cpu":
        return False  # a captured graph would not call the hook

    def keep_scored(_: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        (tokens, hidden, *rest), rows = arguments, scored()
        return tokens, hidden if rows is None else hidden[rows], *rest

    runner.model.logits_processor.register_forward_pre_hook(keep_scored)
    runner.attn_backend._run_sdpa_forward_extend = _attend_unpadded
    return True


def _attend_unpadded(q: Tensor, out: Tensor, *pool_and_entries: Tensor, **options: Any) -> None:
    """SGLang's pads each block's queries to the whole sequence, so a prompt's cost is cubic."""
    keys, values, table, table_rows, lengths = pool_and_entries[:5]
    assert not options["causal"]
    q, out = (x.unflatten(0, (len(lengths), -1)).transpose(1, 2) for x in (q, out))
    for entry, (row, length) in enumerate(zip(table_rows.tolist(), lengths.tolist(), strict=True)):
        slots = table[row, :length]
        k, v = (x.index_select(0, slots).transpose(0, 1)[None] for x in (keys, values))
        out[entry] = F.scaled_dot_product_attention(
            q[entry, None], k.to(q.dtype), v.to(q.dtype), scale=options["scaling"], enable_gqa=True
        )[0]
