"""Nemotron Decision: Nemotron's network with full attention, trained to fill one final mask."""

from dllm_backend.layout import Layout
from dllm_backend.models.config import Config, ModelConfig, require
from dllm_backend.models.families.nemotron import Nemotron
from dllm_backend.models.family import Family


class NemotronDecision(Family):
    name = "Nemotron Decision"
    architectures = ("NemotronForDecision",)
    layouts = {"masks": Layout("full")}
    block_size = 32
    renames = Nemotron.renames
    decides = True

    @classmethod
    def read_config(cls, config: Config) -> ModelConfig:
        require(config, "is_causal", False)
        require(config, "sliding_window")
        return super().read_config(config)
