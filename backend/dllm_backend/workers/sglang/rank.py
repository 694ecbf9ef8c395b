"""One tensor-parallel rank: a ModelRunner, driven with none of SGLang's scheduler around it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.workers.sglang import cpu

LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
}


@dataclass(frozen=True)
class Launch:
    """What every rank starts from."""

    arguments: dict[str, Any]  # SGLang's ServerArgs
    model_type: str
    rope_theta: float
    first_gpu: int
    scratch: Path


@dataclass(frozen=True, slots=True)
class Entries:
    """A pass. SGLang applies no mask in this mode, so each entry is exactly one block."""

    slots: Indices  # [sequences, longest]: where each position's keys and values are
    sequence: Indices  # [entries]
    starts: Indices  # [entries]
    width: int
    scored: Indices | None = None  # the rows whose logits are wanted, if not all


class PlainConfig(PreTrainedConfig):
    """Stands in for the checkpoint's own config class, so that none of its code runs."""


def register_config(model_type: str, rope_theta: float) -> None:
    # SGLang reads `rope_theta`, which transformers moves away, and would silently take 10000.
    config_class: Any = PlainConfig
    config_class.model_type, config_class.rope_theta = model_type, rope_theta
    AutoConfig.register(model_type, PlainConfig, exist_ok=True)


class Rank:
    def __init__(self, launch: Launch, rank: int) -> None:
        for name, value in LOOPBACK_ONLY.items():
            os.environ.setdefault(name, value)
        # Without a file to meet in, torch's store listens on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{launch.scratch}/store"
        # FlashInfer's other path stores keys after attending, so blocks could not share a pass.
        os.environ.setdefault("SGLANG_FLASHINFER_USE_PAGED", "1")
        cpu.adapt()
        cpu.share_cores(launch.arguments["tp_size"])
        register_config(launch.model_type, launch.rope_theta)
        self._runner = _start(launch, rank)
        self.device = torch.device(self._runner.device)
        self.pool_tokens: int = self._runner.max_total_num_tokens
        self._scored: Tensor | None = None
        self._projects_scored_only = cpu.trim(self._runner, lambda: self._scored)
        self._is_alone = launch.arguments["tp_size"] == 1

    @torch.inference_mode()
    def forward(self, entries: Entries, tokens: Tensor | None) -> Tensor:
        """Logits for the scored rows. Only rank 0 brings the tokens."""
        from sglang.srt.configs.model_execution import ModelRole, model_role_scope
        from sglang.srt.distributed.parallel_state import get_tp_group
        from sglang.srt.model_executor import forward_batch_info as info

        count, width, runner = len(entries.starts), entries.width, self._runner

        def put(array: Indices, kind: type = np.int64) -> Tensor:
            return to_device(array.astype(kind), self.device)

        if tokens is None:
            tokens = torch.empty(count * width, dtype=torch.long, device=self.device)
        if not self._is_alone:
            get_tp_group().broadcast(tokens)
        slots = entries.slots + 1  # SGLang keeps slot 0 and table row 0 for padding
        runner.req_to_token_pool.req_to_token[1 : len(slots) + 1, : slots.shape[1]] = put(slots)
        positions, ends = entries.starts[:, None] + np.arange(width), entries.starts + width
        batch = info.ForwardBatch(
            forward_mode=info.ForwardMode.DLLM_EXTEND,
            batch_size=count,
            input_ids=tokens,
            positions=put(positions.ravel()),
            out_cache_loc=put(slots[entries.sequence[:, None], positions].ravel()),
            req_pool_indices=put(entries.sequence + 1),
            seq_lens=put(ends),
            seq_lens_cpu=torch.from_numpy(ends),
            seq_lens_sum=int(ends.sum()),
            extend_num_tokens=len(tokens),
            extend_seq_lens=put(np.full(count, width), np.int32),
            extend_seq_lens_cpu=[width] * count,
            extend_prefix_lens=put(entries.starts, np.int32),
            extend_prefix_lens_cpu=entries.starts.tolist(),
            extend_start_loc=put(np.arange(count) * width, np.int32),
            spec_algorithm=runner.spec_algorithm,
            capture_hidden_mode=info.CaptureHiddenMode.NULL,
        )
        self._scored = None if entries.scored is None else put(entries.scored)
        with model_role_scope(ModelRole.TARGET):
            runner.runner_ids.own_plan(batch).bind(batch, runner.runner_ids)
            batch._init_num_token_non_padded(device=runner.device, is_draft_worker=False)
            logits: Tensor = runner.forward(batch).logits_output.full_logits
        is_cut = self._scored is None or self._projects_scored_only
        return logits if is_cut else logits[self._scored]


def _start(launch: Launch, rank: int) -> Any:
    from sglang.srt import runtime_context as context
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.configs import model_execution as execution
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import bootstrap
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.layers.quantization.unquant import initialize_bf16_gemm_config
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs

    arguments, gpu = ServerArgs(**launch.arguments), launch.first_gpu + rank
    arguments.resolve_once()
    context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(rank, gpu_id=gpu))
    initialize_moe_config()
    initialize_fp8_gemm_config()
    initialize_bf16_gemm_config()
    config, target = ModelConfig.from_server_args(arguments), execution.ModelRole.TARGET
    device = launch.arguments["device"]
    bootstrap.init_parallel_runtime(server_args=arguments, device=device, dist_port=0)
    bootstrap.init_layer_runtime(model_config=config)
    choices = execution.resolve_model_execution_configs({target: config})
    context.install_model_execution_configs(choices)
    with execution.model_role_scope(target):
        share = resolving_view(arguments).mem_fraction_static
        runner = ModelRunner(config, share, gpu, nccl_port=0, server_args=arguments)
        runner.alloc_memory_pool()
        runner.init_attention_backends()
        runner.init_cuda_graphs()
    return runner
