"""What SGLang needs in order to run on a plain CPU. With CUDA present, it does nothing."""

import importlib.util
import os
import sys
from functools import cache
from types import ModuleType
from typing import Any

import torch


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
