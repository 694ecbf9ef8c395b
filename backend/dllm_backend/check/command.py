"""Answers a few prompts twice, with the same decoding rule, and prints where the answers part."""

import gc
from concurrent.futures import Future
from functools import partial
from typing import Any

from dllm_backend import engine
from dllm_backend.batch import Capacity
from dllm_backend.check.cacheless import CachelessRunner
from dllm_backend.check.own_code import OwnCode
from dllm_backend.errors import RequestError, StartupError
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.request import SampleOutput
from dllm_backend.settings import Settings
from dllm_backend.workers.runner import Runner, choose_precision
from dllm_backend.workers.torch_runner import TorchRunner

PROMPTS = ["What is the capital of France?", "Count from 1 to 8.", "spell 1207"]


def check(settings: Settings, prompts: list[str] | None, max_tokens: int) -> bool:
    """True if all tokens agree."""
    prompts = prompts or PROMPTS
    settings = settings.model_copy(update={"max_total_tokens": settings.max_total_tokens or 4096})
    served, capacity = _answers(settings, prompts, max_tokens, engine.load_runner)
    gc.collect()  # two copies of the weights may not fit
    plain = settings.model_copy(update={"quantization": "none", "cuda_graphs": False})
    expected, _ = _answers(plain, prompts, max_tokens, partial(_reference, capacity))

    source = "the checkpoint's own code" if settings.trust_remote_code else "our own layers"
    print(f"Served tokens against a cacheless run of {source}:")
    for prompt, ours, theirs in zip(prompts, served, expected, strict=True):
        print(f"\n{prompt!r}\n  served:    {ours.text!r}\n  cacheless: {theirs.text!r}")
        print(f"  {_verdict(ours, theirs)}")
    return all(a.token_ids == b.token_ids for a, b in zip(served, expected, strict=True))


def _answers(
    settings: Settings, prompts: list[str], max_tokens: int, load_runner: engine.LoadRunner
) -> tuple[list[SampleOutput], Capacity]:
    worker, build = engine.load(settings, load_runner)

    def request(prompt: str) -> dict[str, Any]:
        chat = {"messages": [{"role": "user", "content": prompt}]}
        parameters = {"max_tokens": max_tokens, "logprobs": 2, "seed": 0}
        return (chat if build.tokenizer.has_template else {"text_input": prompt}) | {
            "sampling_parameters": parameters
        }

    try:
        outputs = engine.answer(worker, build, list(map(request, prompts)))
    except RequestError as error:
        raise StartupError(f"a prompt failed: {error}") from None
    return [output.samples[0] for output in outputs], worker.capacity


def _reference(
    capacity: Capacity,
    checkpoint: Checkpoint,
    info: ModelInfo,
    settings: Settings,
    death: Future[str],
) -> Runner:
    precision = choose_precision(settings)
    whole: OwnCode | TorchRunner
    if settings.trust_remote_code:
        whole = OwnCode(checkpoint, info, precision)
    else:
        rows = {"max_batch_tokens": capacity.max_model_len}
        whole = TorchRunner(checkpoint, info, settings.model_copy(update=rows), precision)
    return CachelessRunner(whole.run, capacity, whole.vocabulary, precision.device)


def _verdict(ours: SampleOutput, theirs: SampleOutput) -> str:
    for index, (a, b) in enumerate(zip(ours.logprobs, theirs.logprobs, strict=False)):
        if a.token_id != b.token_id:
            (_, best), (_, second) = b.alternatives
            return (
                f"DIFFERENT from token {index}, where the cacheless run's two best "
                f"log-probabilities are {best - second:.2g} apart"
            )
    gap = max(
        abs(a.logprob - b.logprob) for a, b in zip(ours.logprobs, theirs.logprobs, strict=True)
    )
    return f"the same {len(ours.token_ids)} tokens; log-probabilities within {gap:.1e}"
