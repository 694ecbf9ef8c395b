"""Dream: Qwen2.5 with full attention, where each row predicts the next position."""

from dllm_backend.layout import Layout
from dllm_backend.models.families.causal import QWEN2
from dllm_backend.models.family import Family


class Dream(Family):
    name = "Dream"
    architectures = ("DreamModel",)
    layouts = {"masks": Layout("full", shift=True)}
    block_size = 1024  # it has no blocks: the whole answer is one canvas
    algorithm = "fixed_steps"
    algorithm_defaults = {"fixed_steps": {"ranking": "entropy", "schedule": "linear_time"}}
    mask_token_id = 151666
    stop_token_ids = (151643, 151645)
    stop_markers = ("<|dlm_pad|>",)  # DiffuCoder pads an answer with it, in place of an end token
    tokenizer_type = "qwen2"
    fixed = QWEN2
