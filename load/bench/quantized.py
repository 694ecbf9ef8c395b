"""Compares each weight format with llama.cpp's: speed at a real model's size, and drift."""

import contextlib
import itertools
import pydoc_data.topics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from dllm_backend import Settings
from dllm_backend.check.networks import OurLayers
from dllm_backend.check.reference import Reference
from dllm_backend.engine import loading
from dllm_backend.workers.device import choose_precision
from load.bench.isolated import Isolated
from load.bench.limits import Limits
from load.bench.llama import LlamaCpp, write_gguf
from load.bench.quality import SMOLLM
from load.bench.report import spread
from load.bench.servers import Ours
from load.bench.workload import LONG_PROMPT, Workload, figures
from load.checkpoints import BLOCK, SDAR_1_7B, write

CASES = Workload("4 rows", 1, 4, 16), Workload("32 rows", 8, 4, 12), LONG_PROMPT
PASSAGES, PASSAGE_TOKENS = 8, 256


class Pairing(NamedTuple):
    """Our settings, and llama.cpp's format of the same size."""

    quantization: str
    dtype: str
    peer_format: str
    layer_bytes: float  # per weight
    head_bytes: float


PAIRINGS = {
    "default": Pairing("none", "float32", "BF16", 2, 2),
    "bfloat16": Pairing("none", "bfloat16", "BF16", 2, 2),
    "int8": Pairing("int8", "float32", "Q8_0", 1, 1),
    "int4": Pairing("int4", "float32", "Q4_0", 0.5 + 2 / 32, 1),
}


def speed(repeats: int) -> dict[str, Any]:
    """Times a pass of our whole server and a bare one of llama.cpp. Above 1, ours is faster."""
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        model = write(SDAR_1_7B, Path(folder, "model"))
        gguf_file = write_gguf(model, Path(folder, "BF16.gguf"))
        for label, pairing in PAIRINGS.items():
            quantization, dtype, peer_format, *_ = pairing
            with contextlib.ExitStack() as stack:
                peer = Isolated(stack, LlamaCpp, gguf_file, peer_format)
                peer.call("pass_s", BLOCK, BLOCK, 1)
                limits = Isolated(stack, Limits)
                ours = Ours(stack, model, f"--quantization={quantization}", f"--dtype={dtype}")
                for round_index, case in itertools.product(range(repeats), CASES):
                    own = times[f"{label} against {peer_format}, {case.name}"]
                    our_s, peer_s = _pass_times(ours, peer, case, round_index)
                    read, operations = _work(case, pairing)
                    peak = limits.call("float32_operations_per_s")
                    for name, value in (
                        ("of_bandwidth", read / our_s / limits.call("bytes_per_s")),
                        ("of_float32_peak", operations / our_s / peak),
                        ("ours_s", our_s),
                        ("peer_s", peer_s),
                        ("ratio", peer_s / our_s),
                    ):
                        own[name].append(value)
                    print(label, case.name, our_s, peer_s, file=sys.stderr)
    return {case: {name: spread(x) for name, x in own.items()} for case, own in times.items()}


def _work(case: Workload, pairing: Pairing) -> tuple[float, float]:
    """The bytes of weights that our mean pass reads, and the operations of its matmuls."""
    *layers, head = (outputs * inputs for outputs, inputs in SDAR_1_7B.products())
    layer_bytes, head_bytes = pairing.layer_bytes, pairing.head_bytes
    rows = (BLOCK + 1) * case.requests
    scored = (BLOCK + 1) / 2 * case.requests
    if case is LONG_PROMPT:
        rows = case.prompt
        scored = 1
    return sum(layers) * layer_bytes + head * head_bytes, 2 * (sum(layers) * rows + head * scored)


def _pass_times(
    ours: Ours, peer: Isolated, case: Workload, round_index: int
) -> tuple[float, float]:
    """Random weights settle one token per pass. A block's first pass has its commit's rows too."""
    if case is LONG_PROMPT:
        # With one slot left open in the last block, the first token takes one pass.
        prompts = [prompt[:-1] for prompt in case.prompts(round_index)]
        return ours.run(prompts, 1)[0].times[0], peer.call("pass_s", case.prompt, 1, 1)
    between_blocks = figures(ours.run(case.prompts(round_index), case.answer))["between_blocks_s"]
    rows = case.requests * BLOCK
    return between_blocks / BLOCK, peer.call("pass_s", rows, rows, BLOCK)


@torch.inference_mode()
def drift() -> dict[str, dict[str, float]]:
    """SmolLM2 reads passages of Python's own manual. Figures are against float32."""
    settings = Settings(model=SMOLLM, max_total_tokens=PASSAGE_TOKENS)
    reference = Reference(checkpoint := loading.open_model(settings)[0], settings)
    texts = [" ".join(text.split()) for text in pydoc_data.topics.topics.values()]
    passages = [
        t[:PASSAGE_TOKENS]
        for t in map(reference.tokenizer.encode, texts)
        if len(t) >= PASSAGE_TOKENS
    ]
    passages = passages[:PASSAGES]
    causal = list(range(1, PASSAGE_TOKENS + 1))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    exact = [model(torch.tensor([tokens])).logits[0].log_softmax(-1) for tokens in passages]

    def compare(logits: list[Tensor]) -> dict[str, float]:
        pairs = [(own.log_softmax(-1), right) for own, right in zip(logits, exact, strict=True)]
        divergence = torch.cat([(right.exp() * (right - own)).sum(1) for own, right in pairs])
        agrees = torch.cat([own.argmax(1) == right.argmax(1) for own, right in pairs])
        return {"mean_kl": float(divergence.mean()), "top_1": float(agrees.float().mean())}

    result = {}
    with tempfile.TemporaryDirectory() as folder:
        gguf_file = write_gguf(checkpoint.weight_files().folder, Path(folder, "BF16.gguf"))
        for label, (quantization, dtype, peer_format, *_) in PAIRINGS.items():
            precision = choose_precision(Settings(quantization=quantization, dtype=dtype))
            ours = OurLayers(reference, settings, precision)
            result[label] = compare([ours.logits(tokens, causal) for tokens in passages])
            with contextlib.ExitStack() as stack:
                peer = Isolated(stack, LlamaCpp, gguf_file, peer_format)
                result[peer_format] = compare(
                    [torch.tensor(peer.call("logits", t)) for t in passages]
                )
    return result
