"""`dllm-triton check`: answers a few prompts as served, and holds them against a reference."""

import gc
from dataclasses import dataclass

import torch

from dllm_backend.check.networks import ReferenceNetwork, load_network
from dllm_backend.check.reference import Reference
from dllm_backend.check.replay import Replay
from dllm_backend.engine import loading
from dllm_backend.errors import RequestError, StartupError
from dllm_backend.request import SampleOutput
from dllm_backend.settings import Settings
from dllm_backend.workers.device import choose_precision

PROMPTS = ["What is the capital of France?", "Count from 1 to 8.", "spell 1207"]
# How far log-probabilities may differ: in float32, and with 16 bits or quantized weights.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 0.01, 1.0
ADVICE = (
    "The reference reads only the checkpoint. If your settings are right, write them into its "
    "files, and have mdlm in the name of an A2D mdlm folder."
)


@dataclass(frozen=True)
class Served:
    prompt: str
    replay: Replay
    has_right_prompt: bool
    unstopped: SampleOutput  # with stop tokens ignored
    answer: SampleOutput


def check(settings: Settings, prompts: list[str] | None, max_tokens: int) -> bool:
    """True if everything agrees."""
    if max_tokens < 1:
        raise StartupError(f"--max-tokens is {max_tokens}: it must be at least 1")
    if settings.approximate_cache != "none":
        raise StartupError("approximate_cache changes answers, so leave it out for a check")
    settings = settings.model_copy(update={"max_total_tokens": settings.max_total_tokens or 4096})
    reference = Reference(loading.open_checkpoint(settings), settings)
    disagreements, served = _serve(settings, reference, prompts or PROMPTS, max_tokens)
    if disagreements:
        print(*(f"DIFFERENT {line}" for line in disagreements), ADVICE, sep="\n")
        return False
    gc.collect()  # two copies of the weights may not fit
    torch.cuda.empty_cache()

    precision = choose_precision(settings.model_copy(update={"quantization": "none"}))
    is_exact = precision.dtype == torch.float32 and settings.quantization == "none"
    tolerance = EXACT_TOLERANCE if is_exact else ROUNDED_TOLERANCE
    with torch.inference_mode():
        network = load_network(reference, settings, precision)
        print("The mask and the stop tokens are the checkpoint's.")
        if not reference.knows_layout:
            print("The layout is NOT checked: for this architecture, only the family tells it.")
        print(f"Greedy answers, whatever the default algorithm, against {network.description}:")
        return all([_judge(case, reference, network, tolerance) for case in served])  # noqa: C419


def _serve(
    settings: Settings, reference: Reference, prompts: list[str], max_tokens: int
) -> tuple[list[str], list[Served]]:
    worker, build = loading.load(settings)
    if disagreements := reference.disagreements(build.info):
        return disagreements, []
    served = []
    for prompt in prompts:
        fields, tokens, closing = reference.request(prompt)
        replay = Replay(reference, tokens, closing, max_tokens)
        requests = [
            fields | {"sampling_parameters": replay.parameters | {"ignore_eos": ignore_eos}}
            for ignore_eos in (True, False)
        ]
        try:
            is_right = build.build(requests[0]).samples[0].prompt == tokens
            outputs = loading.answer(worker, build, requests, settings)
        except RequestError as error:
            raise StartupError(f"a prompt failed: {error}") from None
        served.append(Served(prompt, replay, is_right, *(o.samples[0] for o in outputs)))
    return [], served


def _judge(case: Served, reference: Reference, network: ReferenceNetwork, tolerance: float) -> bool:
    print(f"\n{case.prompt!r}\n  served: {case.answer.text!r}")
    if not case.has_right_prompt:
        print("  DIFFERENT prompt tokens than the checkpoint's own tokenizer and template give")
        return False
    stops = reference.stop_token_ids()
    *written, last = case.answer.token_ids
    has_stopped = case.answer.finish_reason == "stop"
    may_stop = last in stops or last in reference.recipe.stop_token_ids
    if stops.intersection(written) or (last in stops and not has_stopped) or has_stopped > may_stop:
        print("  DIFFERENT ending: the answer should end at its first stop token, and only there")
        return False
    widest = 0.0
    for step in case.replay.compare(network, case.unstopped.logprobs):
        if step.gap > tolerance:
            ours, theirs = (
                reference.tokenizer.decode([token])
                for token in (case.unstopped.token_ids[step.token], step.preferred)
            )
            print(
                f"  DIFFERENT from token {step.token}: served {ours!r}, reference {theirs!r}; "
                f"log-probabilities are {step.gap:.2g} apart, and {tolerance:g} is allowed"
            )
            return False
        widest = max(widest, step.gap)
    count = len(case.unstopped.token_ids)
    print(f"  the same {count} tokens; log-probabilities within {widest:.1e}")
    return True
