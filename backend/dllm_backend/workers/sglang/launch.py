"""Turns our settings into SGLang's, and refuses what its runner can't serve."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.kernels.target import Precision
from dllm_backend.models.checkpoint import WEIGHT_INDEX, Checkpoint
from dllm_backend.models.config import DecoderConfig
from dllm_backend.models.family import ModelInfo
from dllm_backend.settings import Settings
from dllm_backend.workers.sglang.rank import Launch

SGLANG_VERSION = "1.0.1"  # we call its internals, which move between releases
MIN_PASS_ROWS = 1024
ARCHITECTURES = ("SDARForCausalLM", "SDARMoeForCausalLM", "LLaDA2MoeModelLM")


def check_support(info: ModelInfo, precision: Precision) -> DecoderConfig:
    try:
        installed = importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:
        installed = "none"
    if installed != SGLANG_VERSION:
        raise StartupError(
            f"setting worker is 'sglang', which needs SGLang {SGLANG_VERSION} "
            f"(found: {installed}); install the sglang extra, or run make install-sglang"
        )
    config, lack = info.config, None
    if not set(info.family.architectures) & set(ARCHITECTURES):
        lack = f"{info.family.name} models"
    elif not set(info.family.architectures) & set(config.raw.get("architectures") or ()):
        lack = "a family other than that of config.json's architectures, which SGLang goes by"
    elif config.raw.get("tie_word_embeddings"):
        lack = "tied embeddings"
    elif config.raw.get("expert_capacity") and precision.device.type == "cpu":
        lack = f"{info.family.name} on a CPU"
    elif precision.quantization in ("int8", "int4"):
        lack = f"quantization {precision.quantization}"
    if lack:
        raise StartupError(f"the sglang worker can't serve {lack}; use the torch worker")
    if precision.quantization == "fp8" and precision.device.type == "cpu":
        raise StartupError("setting quantization is 'fp8', which needs a GPU")
    assert isinstance(config, DecoderConfig)
    return config


def max_entries(capacity: Capacity, block_size: int) -> int:
    """What SGLang calls requests, and sizes its graphs and buffers by. An entry is one block.

    Every running canvas has two, for its commit. A pass with more, from prompts, is split.
    """
    wanted = max(2 * capacity.max_running_requests, MIN_PASS_ROWS // block_size)
    return min(wanted, capacity.max_batch_tokens // block_size)


def plan_launch(
    checkpoint: Checkpoint,
    info: ModelInfo,
    settings: Settings,
    precision: Precision,
    capacity: Capacity,
    scratch: Path,
) -> Launch:
    config, device = check_support(info, precision), precision.device
    if capacity.max_model_len > config.max_positions:
        raise StartupError(
            f"setting max_model_len is {capacity.max_model_len}: for the sglang worker, "
            "raise max_position_embeddings in config.json to that too"
        )
    (scratch / "block.yaml").write_text(json.dumps({"block_size": info.block_size}), "utf-8")
    ours: dict[str, Any] = {
        "model_path": str(_weights_folder(checkpoint)),
        "device": device.type,
        "dtype": str(precision.dtype).removeprefix("torch."),
        "quantization": None if precision.quantization == "none" else precision.quantization,
        "tp_size": settings.tensor_parallel_size,
        "context_length": capacity.max_model_len,
        "max_total_tokens": capacity.total_tokens,
        "max_running_requests": max_entries(capacity, info.block_size),
        "page_size": 1,
        "disable_radix_cache": True,
        "disable_cuda_graph": not settings.cuda_graphs,
        "dllm_algorithm": "LowConfidence",  # turns its diffusion mode on; our algorithms decide
        "dllm_algorithm_config": str(scratch / "block.yaml"),
        "trust_remote_code": False,
    }
    if taken := ours.keys() & settings.sglang_args.keys():
        raise StartupError(f"setting sglang_args can't set {min(taken)}: our own settings do")
    defaults = {"attention_backend": "torch_native"} if device.type == "cpu" else {}
    arguments = defaults | {"grammar_backend": "none"} | settings.sglang_args | ours
    model_type, theta = config.raw["model_type"], config.rope["rope_theta"]
    return Launch(arguments, model_type, theta, device.index or 0, scratch)


def _weights_folder(checkpoint: Checkpoint) -> Path:
    """SGLang reads all of each file that an index names, and without one, every file."""
    files = checkpoint.weight_files()
    index = checkpoint.read_json(WEIGHT_INDEX, optional=True).get("weight_map", {})
    taken = set(index.values()) or {file.name for file in files.folder.glob("*.safetensors")}
    if stale := files.stale_copy() or min(taken - set(files.names), default=None):
        raise StartupError(
            f"the sglang worker would load {stale}, which is left over from another save; "
            "remove it, or use the torch worker"
        )
    return files.folder
