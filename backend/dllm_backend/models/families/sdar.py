"""SDAR: Qwen3's layers, trained to fill masked blocks on a grid."""

from collections.abc import Mapping
from typing import Any

from dllm_backend.layout import Layout
from dllm_backend.models.config import DecoderConfig
from dllm_backend.models.family import Family


class Sdar(Family):
    name = "SDAR"
    architectures = ("SDARForCausalLM",)
    layout = Layout("grid")
    block_size = 4
    mask_token_id = 151669
    stop_token_ids = (151645, 151643)

    @classmethod
    def read_config(cls, config: Mapping[str, Any]) -> DecoderConfig:
        return DecoderConfig.read(config, qk_norm=True)
