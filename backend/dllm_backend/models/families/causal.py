"""Ordinary left-to-right models. They are not diffusion models: `jacobi` decodes them."""

from dllm_backend.layout import Layout
from dllm_backend.models.checkpoint import CONFIG_FILES, Checkpoint
from dllm_backend.models.config import Config, ModelConfig, require
from dllm_backend.models.family import Family

QWEN2 = {"qkv_bias": True, "output_bias": False}
QWEN3 = {"qk_norm": True}
DIFFUSION_KEYS = ("mask_token_id", "block_size", "bd_size")
# SDAR's and Fast-dLLM's, whose configs need have none of those keys.
DIFFUSION_MASKS = ("<|MASK|>", "|<MASK>|")


class Llama(Family):
    name = "Llama"
    architectures = ("LlamaForCausalLM",)
    layouts = {"guesses": Layout("causal", shift=True)}
    block_size = 4
    algorithm = "jacobi"

    @classmethod
    def doubt(cls, checkpoint: Checkpoint, model_name: str) -> str | None:
        """A diffusion model that was saved through its parent's class has the parent's name."""
        signs = [
            f"{file} has {key}"
            for file in CONFIG_FILES
            for key in DIFFUSION_KEYS
            if checkpoint.read_json(file, optional=True).get(key) is not None
        ]
        mask = str(checkpoint.read_json("tokenizer_config.json", optional=True).get("mask_token"))
        signs += [f"tokenizer_config.json has mask_token {m}" for m in DIFFUSION_MASKS if m in mask]
        doubt = "its architecture is causal, but {}, as in a diffusion model"
        return doubt.format(signs[0]) if signs else None

    @classmethod
    def read_config(cls, config: Config) -> ModelConfig:
        require(config, "is_causal", True)  # or transformers would attend both ways
        for part in (config, config.get("rope_parameters")):
            if isinstance(part, dict):  # transformers' models of these would ignore it
                require(part, "partial_rotary_factor", 1.0)
        return super().read_config(config)


class Qwen2(Llama):
    name = "Qwen2"
    architectures = ("Qwen2ForCausalLM",)
    fixed = QWEN2


class Qwen3(Llama):
    name = "Qwen3"
    architectures = ("Qwen3ForCausalLM",)
    fixed = QWEN3
