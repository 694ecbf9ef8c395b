"""Fast-dLLM v2: Qwen2.5 on a grid, where each row predicts the next position."""

from dllm_backend.layout import Layout
from dllm_backend.models.families.causal import QWEN2
from dllm_backend.models.family import Family


class FastDllm(Family):
    name = "Fast-dLLM v2"
    architectures = ("Fast_dLLM_QwenForCausalLM",)
    layouts = {"masks": Layout("grid", shift=True, seeds_first_slot=True)}
    block_size = 32
    block_size_key = "bd_size"
    algorithm_defaults = {name: {"sub_block_size": 8} for name in ("low_confidence", "factor")}
    mask_token_id = 151665
    stop_token_ids = (151645,)
    fixed = QWEN2
