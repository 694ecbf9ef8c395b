"""What a plugin builds on. These names are public."""

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters
from dllm_backend.algorithms.scores import Scores
from dllm_backend.inputs.prompts import InputProcessor
from dllm_backend.layout import Layout
from dllm_backend.models.family import Family, ImageProcessor

__all__ = [
    "Algorithm",
    "Canvases",
    "Family",
    "ImageProcessor",
    "InputProcessor",
    "Layout",
    "Parameters",
    "Scores",
]
