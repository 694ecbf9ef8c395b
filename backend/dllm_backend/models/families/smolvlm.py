"""SmolVLM: a Llama that sees. It is no diffusion model, but its real weights run on a CPU."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn

from dllm_backend.models.config import Config, ModelConfig, require
from dllm_backend.models.families.causal import Llama
from dllm_backend.models.family import ImageProcessor, Piece
from dllm_backend.models.network import Network
from dllm_backend.models.weights import Weights

ARCHITECTURES = ("Idefics3ForConditionalGeneration",)
EDGE = "<fake_token_around_image>"


class SmolVlm(Llama):
    name = "SmolVLM"
    architectures = ARCHITECTURES
    renames = {"model.": "model.text_model."}

    @classmethod
    def read_config(cls, config: Config) -> ModelConfig:
        require(config["text_config"], "model_type", "llama")
        tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
        return super().read_config({**config["text_config"], **tied})

    @classmethod
    def build(cls, config: ModelConfig, weights: Weights) -> Network:
        weights.skip("model.vision_model.", "model.connector.")
        return super().build(config, weights)

    @classmethod
    def tower_size(cls, config: Config) -> int:
        from transformers import Idefics3Config  # the file leaves out what is as its defaults

        whole = cast(Any, Idefics3Config).from_dict(dict(config))
        own = whole.vision_config
        layers = own.num_hidden_layers * (4 * own.hidden_size + 2 * own.intermediate_size)
        return int(
            own.hidden_size * (layers + whole.scale_factor**2 * whole.text_config.hidden_size)
        )


class SmolVlmImages(ImageProcessor):
    """A picture is cut into tiles, and followed by one tile of the whole."""

    name = "SmolVLM"
    architectures = ARCHITECTURES
    prefix = "model."

    def __init__(self, folder: Path, config: Config, encode: Callable[[str], list[int]]) -> None:
        from transformers import Idefics3Config, Idefics3ImageProcessorPil

        self._config = cast(Any, Idefics3Config).from_dict(dict(config))
        self._resizer: Any = Idefics3ImageProcessorPil.from_pretrained(folder)
        self._encode, self.placeholder = encode, self._config.image_token_id
        vision = self._config.vision_config
        side = vision.image_size // vision.patch_size // self._config.scale_factor
        self._rows = [self.placeholder] * side**2

    def tokens(self, width: int, height: int) -> list[int]:
        _, rows, columns = self._resizer.get_number_of_image_patches(height, width)
        tokens: list[int] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                tokens += [*self._encode(f"{EDGE}<row_{row}_col_{column}>"), *self._rows]
            tokens += self._encode("\n\n" if row == rows else "\n")
        return [*tokens, *self._encode(f"{EDGE}<global-img>"), *self._rows, *self._encode(EDGE)]

    def preprocess(self, picture: Image) -> list[Piece]:
        from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics

        # Its own first resizing would copy all the pixels three times, while it holds the GIL.
        resizer, shape = self._resizer, np.empty((0, picture.height, picture.width))
        if resizer.do_resize:
            height, width = idefics.get_resize_output_image_size(shape, resizer.size.longest_edge)
            picture = picture.resize((width, height), resizer.resample)
        (tiles,) = resizer(images=[[picture]], do_resize=False, return_tensors="np")["pixel_values"]
        return [{"tile": tile[None]} for tile in tiles]

    def build_tower(self) -> nn.Module:
        return _Tower(self._config)


class _Tower(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3 import modeling_idefics3 as idefics

        super().__init__()
        self.vision_model = idefics.Idefics3VisionTransformer._from_config(config.vision_config)
        self.connector = idefics.Idefics3Connector(config)

    def forward(self, tile: Tensor) -> Tensor:
        rows: Tensor = self.connector(self.vision_model(pixel_values=tile).last_hidden_state)[0]
        return rows
