"""Nemotron-Labs-Diffusion: one network that both denoises blocks and predicts left to right."""

from dllm_backend.layout import Layout
from dllm_backend.models.config import Config, ModelConfig, require, size
from dllm_backend.models.family import Family


class Nemotron(Family):
    name = "Nemotron-Labs-Diffusion"
    architectures = ("NemotronLabsDiffusionModel",)
    layouts = {
        "masks": Layout("causal", two_way_canvas=True, seeds_first_slot=True),
        "speculation": Layout("causal", shift=True, speculates=True),
        "guesses": Layout("causal", shift=True),
    }
    block_size = 32
    algorithm = "fast_diffuser"
    mask_token_id = 100
    renames = {"model.": "encoder.", "lm_head": "diffusion_head"}
    drafting_adapter = "linear_spec_lora"

    @classmethod
    def read_config(cls, config: Config) -> ModelConfig:
        read = super().read_config(config)
        if size(config, "sliding_window", read.position_limit) < read.position_limit:
            require(config, "sliding_window")  # its layers have no switch to turn a window off
        return read
