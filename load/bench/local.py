"""The systems that need no server."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import DynamicCache, Qwen3Config, Qwen3ForCausalLM

from dllm_backend import Settings, load
from dllm_backend.engine.engine import Engine
from dllm_backend.kernels.cpu import library
from dllm_backend.kernels.linear import cpu
from load.bench.workload import Answer
from load.checkpoints import BENCH, BLOCK

Product = Callable[[torch.Tensor], torch.Tensor]


class Direct:
    """Our scheduler as a library, with no Triton."""

    def __init__(self, model: Path, **settings: Any) -> None:
        self.worker, self.builder = load(Settings(model=str(model), **settings))
        self.engine = Engine.local(self.worker)
        self.engine.window = sys.maxsize  # a workload's requests all arrive at once

    def close(self) -> None:
        """It lets go of the model, even if a caller still holds this object."""
        self.engine.close()
        self.worker.close().result()
        del self.engine, self.worker, self.builder

    def run(self, prompts: list[list[int]], length: int, **sampling: object) -> list[Answer]:
        started, answers = time.perf_counter(), [Answer() for _ in prompts]
        parameters = {"max_tokens": length, "ignore_eos": True, **sampling}
        requests = [
            {"input_ids": prompt, "stream": True, "sampling_parameters": parameters}
            for prompt in prompts
        ]
        for index, message in self.engine.messages(map(self.builder.build, requests)):
            answer, output = answers[index], message.data
            if message.type == "error":
                raise output
            answer.note(output.samples[0].token_ids, started)
            answer.passes = output.stats.passes if output.stats else 0
        return answers


class TransformersLoop:
    """A model card's loop: a batch in lockstep, a KV cache, and a pass to commit each block."""

    def __init__(
        self, model: Path, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        raw = json.loads((model / "config.json").read_bytes())
        config = Qwen3Config.from_dict(raw | {"model_type": "qwen3"})
        with torch.device(device):
            self._model = Qwen3ForCausalLM(config).type(dtype).eval()
        self._device = device
        self._model.load_state_dict(load_file(model / "model.safetensors"))

    @torch.inference_mode()
    def run(self, prompts: list[list[int]], length: int) -> list[Answer]:
        """The prompts are equally long, and whole blocks."""
        started, answers, cache = time.perf_counter(), [Answer() for _ in prompts], DynamicCache()
        self._forward(torch.tensor(prompts, device=self._device), cache, logits=1)
        for done in range(BLOCK, length + 1, BLOCK):
            block = torch.full((len(prompts), BLOCK), BENCH.mask, device=self._device)
            while (is_open := block == BENCH.mask).any():
                confidence, tokens = self._forward(block, cache).softmax(-1).max(-1)
                cache.crop(-BLOCK)
                confidence = confidence.where(is_open, -1)
                settled = (confidence > 0.95) | (confidence == confidence.amax(1, keepdim=True))
                block = tokens.where(settled & is_open, block)
            for answer, own in zip(answers, block.tolist(), strict=True):
                answer.note(own, started)
            if done < length:
                self._forward(block, cache, logits=1)
        return answers

    @torch.inference_mode()
    def closest_call(self, context: list[int]) -> float:
        """The smallest margin, between tokens or between slots, in the block after `context`."""
        cache, margins = DynamicCache(), []
        block = torch.full((1, BLOCK), BENCH.mask)
        self._forward(torch.tensor([context]), cache, logits=1)
        while (is_open := block[0] == BENCH.mask).any():
            best, tokens = self._forward(block, cache)[0].log_softmax(-1).topk(2)
            cache.crop(-BLOCK)
            sureness, slots = best[:, 0].where(is_open, -torch.inf).topk(2)
            margins += [sureness[0] - sureness[1], best[slots[0], 0] - best[slots[0], 1]]
            block[0, slots[0]] = tokens[slots[0], 0]
        return min(map(float, margins))

    def _forward(self, tokens: torch.Tensor, cache: DynamicCache, logits: int = 0) -> torch.Tensor:
        blocks = (
            torch.arange(cache.get_seq_length() + tokens.shape[1], device=self._device) // BLOCK
        )
        sees = (blocks <= blocks[-tokens.shape[1] :, None])[None, None]
        output = self._model(
            tokens, attention_mask=sees, past_key_values=cache, logits_to_keep=logits
        )
        result: torch.Tensor = output.logits
        return result


def _with_onednn(weight: torch.Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.float(), 32)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


class Limit:
    """The matrix products alone, for the rows that the work needs, with the fastest exact kernel.

    Random weights settle one token a pass. So a block takes four passes, which project 4, 3, 2
    and 1 rows a request, and the first also carries the prompt or the block before.
    """

    def __init__(self) -> None:
        shapes = BENCH.products()
        self._inputs = [inputs for _, inputs in shapes]
        c = library.build()
        ours = cpu.AmxBfloat16Linear if library.has_amx(c) else cpu.PanelLinear
        formats: list[Callable[[torch.Tensor], Product]] = [
            lambda weight: ours(c, weight, None),
            lambda weight: cpu.Float16Linear(weight, None),
            _with_onednn,
        ]
        self._kernels = [
            [pack(torch.randn(shape).bfloat16()) for shape in shapes] for pack in formats
        ]

    def run(self, prompts: list[list[int]], length: int) -> list[Answer]:
        count = len(prompts)
        first = self._pass(count * (len(prompts[0]) + BLOCK), count * BLOCK)
        folded = self._pass(count * 2 * BLOCK, count * BLOCK)
        rest = sum(self._pass(count * BLOCK, count * left) for left in range(1, BLOCK))
        times = [first + rest + block * (folded + rest) for block in range(length // BLOCK)]
        return [Answer([0] * length, times) for _ in prompts]

    @torch.inference_mode()
    def _pass(self, rows: int, projected: int) -> float:
        x = {size: torch.randn(rows, size) for size in set(self._inputs)}
        inputs, timings = (
            [*(x[size] for size in self._inputs[:-1]), x[BENCH.hidden][:projected]],
            [],
        )
        for products in self._kernels:
            started = time.perf_counter()
            for _ in range(repeats := max(1, 64 // rows)):
                for product, own in zip(products, inputs, strict=True):
                    product(own)
            timings.append((time.perf_counter() - started) / repeats)
        return min(timings)
