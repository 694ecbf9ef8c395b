"""DiffusionGemma: a causal context, and a canvas that starts as random tokens."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from PIL.Image import Image
from torch import Tensor, nn

from dllm_backend.layout import Layout
from dllm_backend.models.config import Config, ModelConfig, counts_that_divide, require
from dllm_backend.models.family import Family, ImageProcessor, Piece
from dllm_backend.models.gemma import DECODER, ENCODER, GemmaDecoder, gemma_sizes
from dllm_backend.models.network import Sizes
from dllm_backend.models.weights import Weights


class GemmaConfig(ModelConfig):
    @property
    def rank_counts(self) -> list[int]:
        text = _text_config(self.raw)
        layers = (text.per_layer_config[i] for i in range(text.num_hidden_layers))
        kv_heads = [own.num_key_value_heads for own in layers]
        return counts_that_divide(text.num_attention_heads, kv_heads)


class DiffusionGemma(Family):
    name = "DiffusionGemma"
    architectures = ("DiffusionGemmaForBlockDiffusion",)
    layouts = {"noise": Layout("causal", two_way_canvas=True)}
    block_size = 256
    block_size_key = "canvas_length"
    algorithm = "renoise"
    stop_token_ids = (1, 106, 50)
    headers = {"<|channel>": "thought\n"}  # an answer opens with a thought, even an empty one
    context_modules = {ENCODER: DECODER}

    @classmethod
    def read_config(cls, config: Config) -> ModelConfig:
        text = config["text_config"]
        require(text, "hidden_activation", "gelu_pytorch_tanh")
        require(text, "use_bidirectional_attention", "vision")
        text = _text_config(config)
        return GemmaConfig(config, text.vocab_size, text.hidden_size, text.max_position_embeddings)

    @classmethod
    def read_algorithm_defaults(
        cls, config: Config, generation_config: Config
    ) -> Mapping[str, Mapping[str, Any]]:
        require(generation_config, "stability_threshold", 1, file="generation_config.json")
        given = {k: generation_config.get(k) for k in ("t_min", "t_max", "confidence_threshold")}
        given["steps"] = generation_config.get("max_denoising_steps")
        sampler = generation_config.get("sampler_config") or {}
        given["entropy_bound"] = sampler.get("entropy_bound")
        return {"renoise": given}

    @classmethod
    def build(cls, config: ModelConfig, weights: Weights) -> GemmaDecoder:
        return GemmaDecoder(_text_config(config.raw), weights)

    @classmethod
    def sizes(cls, config: ModelConfig) -> Sizes:
        return gemma_sizes(_text_config(config.raw))

    @classmethod
    def tower_size(cls, config: Config) -> int:
        if not (own := config.get("vision_config")):
            return 0
        layer = 4 * own["hidden_size"] + 3 * own["intermediate_size"]
        widths = own["num_hidden_layers"] * layer + 2 * own["position_embedding_size"]
        return int(own["hidden_size"] * widths)


class GemmaImages(ImageProcessor):
    """A picture keeps its shape, and is scaled to fill a budget of rows."""

    name = "DiffusionGemma"
    architectures = DiffusionGemma.architectures
    prefix = "model.encoder."

    def __init__(self, folder: Path, config: Config, encode: Callable[[str], list[int]]) -> None:
        from transformers import DiffusionGemmaConfig
        from transformers.models.gemma4 import image_processing_pil_gemma4 as resizing

        self._config = cast(Any, DiffusionGemmaConfig).from_dict(copy.deepcopy(dict(config)))
        if self._config.vision_config is None:
            raise ValueError("config.json has no vision_config")
        self._fit = resizing.get_aspect_ratio_preserving_size
        self.placeholder = self._config.image_token_id
        self.two_way = self._config.text_config.use_bidirectional_attention == "vision"
        self.window = self._config.text_config.sliding_window
        resizer: Any = resizing.Gemma4ImageProcessorPil
        has_options = any(folder.glob("*processor_config.json"))
        self._resizer = resizer.from_pretrained(folder) if has_options else resizer()

    def tokens(self, width: int, height: int) -> list[int]:
        patch, pool = self._resizer.patch_size, self._resizer.pooling_kernel_size
        max_patches = self._resizer.max_soft_tokens * pool**2
        height, width = self._fit(height, width, patch, max_patches, pool)
        rows = [self.placeholder] * (height * width // (patch * pool) ** 2)
        return [self._config.boi_token_id, *rows, self._config.eoi_token_id]

    def preprocess(self, picture: Image) -> list[Piece]:
        made = self._resizer(images=[picture], return_tensors="np")
        return [{"patches": made["pixel_values"], "places": made["image_position_ids"]}]

    def build_tower(self) -> nn.Module:
        return _Tower(self._config)


class _Tower(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers import AutoModel
        from transformers.models.diffusion_gemma import modeling_diffusion_gemma as gemma

        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.embed_vision = gemma.DiffusionGemmaMultimodalEmbedder(
            config.vision_config, config.text_config
        )

    def forward(self, patches: Tensor, places: Tensor) -> Tensor:
        pooled = self.vision_tower(pixel_values=patches, pixel_position_ids=places)
        rows: Tensor = self.embed_vision(inputs_embeds=pooled.last_hidden_state)
        return rows.flatten(0, -2)


def _text_config(config: Config) -> Any:
    from transformers import DiffusionGemmaTextConfig  # slow, and no other family needs it

    return DiffusionGemmaTextConfig.from_dict(dict(config["text_config"]))
