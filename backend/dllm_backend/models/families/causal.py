"""Ordinary left-to-right models. They are not diffusion models: `jacobi` decodes them."""

from dllm_backend.layout import Layout
from dllm_backend.models.family import Family


class Llama(Family):
    name = "Llama"
    architectures = ("LlamaForCausalLM",)
    layout = Layout("causal", shift=True)
    block_size = 4
    canvas_kind = "guesses"
    algorithm = "jacobi"
