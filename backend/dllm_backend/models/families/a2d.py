"""A2D: Qwen or Llama turned into a diffusion model, by blocks (bd3lm) or as a whole (mdlm)."""

from pathlib import PurePath

from dllm_backend.layout import Layout
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.config import Config, DecoderConfig
from dllm_backend.models.families.causal import QWEN2, QWEN3
from dllm_backend.models.family import Family

PARENTS = {"A2DQwen3LMHeadModel": QWEN3, "A2DQwen2LMHeadModel": QWEN2, "A2DLlamaLMHeadModel": {}}


class Bd3lm(Family):
    name = "A2D bd3lm"
    architectures = tuple(PARENTS)
    layouts = {"masks": Layout("grid", grid_ends_with_prompt=True)}
    block_size = 32
    algorithm = "fixed_steps"
    template_defaults = {"enable_thinking": False}
    mask_token_id = 151669
    stop_token_ids = (151645,)

    @classmethod
    def read_config(cls, config: Config) -> DecoderConfig:
        return DecoderConfig.read(config, **_parent(config))

    @classmethod
    def usual_mask(cls, config: Config) -> int | None:
        return cls.mask_token_id if _parent(config) is QWEN3 else None

    @classmethod
    def doubt(cls, checkpoint: Checkpoint, model_name: str) -> str | None:
        if ("mdlm" in model_name.lower()) != ("bd3lm" in model_name.lower()):
            return None
        return (
            "a2d-bd3lm and a2d-mdlm have the same config.json but attend differently, and the "
            f"name {model_name!r} does not say which it is"
        )


class Mdlm(Bd3lm):
    name = "A2D mdlm"
    layouts = {"masks": Layout("full")}

    @classmethod
    def claims(cls, config: Config, model_name: str) -> bool:
        return "mdlm" in PurePath(model_name).name.lower()  # the two share one config


def _parent(config: Config) -> dict[str, bool]:
    known = (PARENTS[name] for name in config.get("architectures") or () if name in PARENTS)
    return next(known, QWEN3)
