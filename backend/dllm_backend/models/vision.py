"""What a family that sees images declares about them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray
from PIL.Image import Image
from torch import nn

from dllm_backend.models.config import Config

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
