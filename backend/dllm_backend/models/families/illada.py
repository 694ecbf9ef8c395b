"""iLLaDA: Llama's layers and names, with full attention."""

from dllm_backend.layout import Layout
from dllm_backend.models.config import Config, ModelConfig, require
from dllm_backend.models.family import Family


class Illada(Family):
    name = "iLLaDA"
    architectures = ("ILLaDAForCausalLM",)
    layouts = {"masks": Layout("full")}
    block_size = 32
    algorithm = "fixed_steps"
    mask_token_id = 5

    @classmethod
    def read_config(cls, config: Config) -> ModelConfig:
        require(config, "layer_norm_eps")  # with which its norms would not be RMS ones
        return super().read_config(config)
