"""What a family declares, about text and images, and the facts of a checkpoint that follow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray
from PIL.Image import Image
from torch import nn

from dllm_backend.algorithms.base import CanvasKind
from dllm_backend.errors import StartupError
from dllm_backend.layout import Layout
from dllm_backend.models.adapters import AdapterRoom
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.config import Config, DecoderConfig, ModelConfig
from dllm_backend.models.decoder import Decoder, decoder_sizes
from dllm_backend.models.layers import MixtureConfig
from dllm_backend.models.network import Network, Sizes
from dllm_backend.models.weights import Weights

Piece = Mapping[str, NDArray[Any]]  # the keyword arguments of one call to a tower


class ImageProcessor:
    """It is chosen by the checkpoint's architecture. Its methods run on any thread."""

    name: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    prefix: ClassVar[str]  # of the tower's tensors in the checkpoint

    two_way = False  # rows of an image that stand together see each other
    window = 0  # even further back than this sliding window of the model's
    placeholder: int  # stands for an image in a prompt, and for each of its rows in `tokens`

    def __init__(self, folder: Path, config: Config, encode: Callable[[str], list[int]]) -> None:
        """`folder` has the checkpoint's small files, and `encode` tokenizes a text."""

    def tokens(self, width: int, height: int) -> list[int]:
        """What replaces the placeholder of a picture of this size."""
        raise NotImplementedError

    def preprocess(self, picture: Image) -> list[Piece]:
        """The picture is in RGB. The pieces' rows, end to end, are the image's."""
        raise NotImplementedError

    def build_tower(self) -> nn.Module:
        """Without its weights. It takes a piece's tensors, and gives [rows, hidden]."""
        raise NotImplementedError


class Family:
    """As it stands, a network with Llama's layers and names. Override what differs."""

    name: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    layouts: ClassVar[Mapping[CanvasKind, Layout]]  # they must agree on how a prompt attends
    block_size: ClassVar[int]
    block_size_key: ClassVar[str] = "block_size"
    has_one_width: ClassVar[bool] = False
    algorithm: ClassVar[str] = "low_confidence"
    algorithm_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # by algorithm
    template_defaults: ClassVar[Mapping[str, Any]] = {}
    mask_token_id: ClassVar[int | None] = None  # for checkpoints that name none
    stop_token_ids: ClassVar[tuple[int, ...]] = ()  # for those whose generation config has none
    stop_markers: ClassVar[tuple[str, ...]] = ()  # these end an answer if they are added tokens
    tokenizer_type: ClassVar[str | None] = None  # transformers' equal of their own tokenizer code
    # Text that is part of a marker when it follows that special token, and is skipped with it.
    headers: ClassVar[Mapping[str, str]] = {}
    closing_tokens: ClassVar[int] = 0  # those that the tokenizer appends; they follow the answer
    renames: ClassVar[Mapping[str, str]] = {}  # parts of Llama's tensor names -> the family's
    fixed: ClassVar[Mapping[str, Any]] = {}  # DecoderConfig's fields that its code decides
    # If context rows run modules of their own on the canvas's weights: the prefixes of both.
    context_modules: ClassVar[Mapping[str, str]] = {}
    drafting_adapter: ClassVar[str | None] = None  # a folder that a checkpoint may have
    decides: ClassVar[bool] = False  # its checkpoints hold their own prompt for decisions

    @classmethod
    def claims(cls, config: Config, model_name: str) -> bool:
        """Of the families that claim a checkpoint, the most derived one gets it."""
        return True

    @classmethod
    def doubt(cls, checkpoint: Checkpoint, model_name: str) -> str | None:
        """Why a checkpoint that it has claimed may be another family's. Then the user must say."""
        return None

    @classmethod
    def block_size_in(cls, model_name: str) -> int | None:
        """For a checkpoint whose config names none."""
        return None

    @classmethod
    def usual_mask(cls, config: Config) -> int | None:
        """For a checkpoint that names none."""
        return cls.mask_token_id

    @classmethod
    def read_config(cls, config: Config) -> ModelConfig:
        return DecoderConfig.read(config, **cls.fixed)

    @classmethod
    def read_algorithm_defaults(
        cls, config: Config, generation_config: Config
    ) -> Mapping[str, Mapping[str, Any]]:
        return cls.algorithm_defaults

    @classmethod
    def mixture(cls, config: DecoderConfig, layer: int) -> MixtureConfig | None:
        return None

    @classmethod
    def build(cls, config: ModelConfig, weights: Weights) -> Network:
        assert isinstance(config, DecoderConfig)
        return Decoder(config, weights, [cls.mixture(config, i) for i in range(config.layers)])

    @classmethod
    def sizes(cls, config: ModelConfig) -> Sizes | None:
        """For planning memory before there are weights. None if it can't say."""
        if not isinstance(config, DecoderConfig):
            return None
        return decoder_sizes(config, [cls.mixture(config, i) for i in range(config.layers)])

    @classmethod
    def tower_size(cls, config: Config) -> int:
        """The number of weights that see images."""
        return 0


@dataclass(frozen=True)
class ModelInfo:
    family: type[Family]
    config: ModelConfig
    block_size: int
    mask_token_id: int | None
    stop_token_ids: frozenset[int]
    algorithm_defaults: Mapping[str, Mapping[str, Any]]
    images: ImageProcessor | None = None
    adapters: AdapterRoom | None = None

    @property
    def layout(self) -> Layout:
        return next(iter(self.family.layouts.values()))

    def check_ranks(self, size: int) -> None:
        if size not in (counts := self.config.rank_counts):
            raise StartupError(
                f"setting tensor_parallel_size is {size}, which does not divide this "
                f"{self.family.name} model: it may be {', '.join(map(str, counts))}"
            )
