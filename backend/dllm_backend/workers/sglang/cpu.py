"""What SGLang needs in order to run on a plain CPU. With CUDA present, it does nothing."""

import importlib.util
import sys
from functools import cache
from types import ModuleType
from typing import Any

import torch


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
