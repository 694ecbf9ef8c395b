"""Stable-DiffCoder: Llama's layers, trained to fill masked blocks on a grid."""

from dllm_backend.layout import Layout
from dllm_backend.models.family import Family


class StableDiffcoder(Family):
    name = "Stable-DiffCoder"
    architectures = ("StableDiffcoderForCausalLM",)
    layouts = {"masks": Layout("grid")}
    block_size = 4
    mask_token_id = 5
