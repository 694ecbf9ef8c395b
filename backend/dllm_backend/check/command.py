"""`dllm-triton check`: answers a few prompts as served, and holds them against a reference."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dllm_backend.check.networks import ReferenceNetwork, load_network
from dllm_backend.check.reference import Reference
from dllm_backend.engine import loading
from dllm_backend.errors import RequestError, StartupError
from dllm_backend.request import SampleOutput, SlotLogprob
from dllm_backend.settings import Settings
from dllm_backend.workers.device import choose_precision

ALTERNATIVES = 3
PROMPTS = ["What is the capital of France?", "Count from 1 to 8.", "spell 1207"]
# How far log-probabilities may differ: in float32, and with 16 bits or quantized weights.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 0.01, 1.0
ADVICE = "The reference reads only the checkpoint. If your settings are right, write them into it."


@dataclass(frozen=True)
class Comparison:
    token: int  # its number in the answer
    gap: float  # the max log-probability error, or the reference's lead for another token
    preferred: int  # the reference's token there


class Replay:
    def __init__(
        self, reference: Reference, prompt: list[int], closing: list[int], min_tokens: int
    ) -> None:
        self._reference, self._prompt, self._closing = reference, prompt, closing
        self._layout, self._width = reference.recipe.layout, reference.block_size
        self._offset = -len(prompt) % self._width if self._layout.grid_ends_with_prompt else 0
        self.parameters: dict[str, Any] = {"logprobs": ALTERNATIVES, "ignore_eos": True}
        # The answer runs to the end of a block, so that every slot that a pass saw is known.
        self._end = len(prompt)
        while self._end < len(prompt) + min_tokens:
            self._end = self._block_end(self._end)
        if reference.recipe.starts_from_noise:
            # Later passes are fed random draws, so only the first can be compared.
            self._end = self._block_end(len(prompt))
            self._noise = [prompt[7 * slot % len(prompt)] for slot in range(self._width)]
            self.parameters |= {"diffusion_seed_canvas": self._noise, "diffusion_max_steps": 1}
        elif reference.recipe.is_left_to_right:
            self.parameters["algorithm"] = "jacobi"
        else:
            self.parameters |= {"algorithm": "low_confidence", "threshold": 1, "sub_block_size": 0}
        if self._layout.context == "full" or reference.recipe.is_left_to_right:
            self._end = len(prompt) + min_tokens
        self.parameters["max_tokens"] = self._end - len(prompt)

    def compare(self, network: ReferenceNetwork, served: list[SlotLogprob]) -> Iterator[Comparison]:
        """In the order in which the tokens were settled."""
        recipe = self._reference.recipe
        first = len(self._prompt)
        entries = dict(enumerate(served, first))
        tokens = self._prompt + [entry.token_id for entry in served]
        if recipe.starts_from_noise or recipe.is_left_to_right:
            fed = self._prompt + self._noise if recipe.starts_from_noise else tokens
            logprobs = self._logprobs(network, fed, first if recipe.starts_from_noise else len(fed))
            for position, entry in entries.items():
                row = logprobs[position - self._layout.shift]
                yield _comparison(position - first, entry, row, row.max())
            return
        start = first
        while start < self._end:
            end = min(self._block_end(start), self._end)
            order = sorted(range(start, end), key=lambda position: entries[position].step)
            for count, position in enumerate(order):
                rows = self._pass(network, tokens, start, end, is_open=order[count:])
                best = torch.stack([row.max() for row in rows.values()]).max()
                if position not in rows:  # the reference would have settled another slot first
                    position = min(rows)
                    yield Comparison(position - first, torch.inf, int(rows[position].argmax()))
                yield _comparison(position - first, entries[position], rows[position], best)
            start = end

    def _pass(
        self, network: ReferenceNetwork, tokens: list[int], start: int, end: int, is_open: list[int]
    ) -> dict[int, Tensor]:
        """The log-probabilities of the positions that this pass may settle."""
        layout, mask = self._layout, self._reference.mask_token_id
        assert mask is not None
        starts_block = layout.context != "grid" or (start + self._offset) % self._width == 0
        if layout.seeds_first_slot and starts_block and start in is_open:
            return {start: self._logprobs(network, tokens[:start], start)[-1]}
        fed = [mask if at in is_open else token for at, token in enumerate(tokens[:end])]
        if layout.context == "full":
            fed += [mask] * (self._end - end) + self._closing
        logprobs = self._logprobs(network, fed, start)
        return {position: logprobs[position - layout.shift] for position in is_open}

    def _logprobs(self, network: ReferenceNetwork, tokens: list[int], canvas_start: int) -> Tensor:
        def visible_until(position: int) -> int:
            if self._layout.context == "full" or position >= canvas_start:
                return len(tokens)
            return self._block_end(position) if self._layout.context == "grid" else position + 1

        ends = [min(visible_until(position), len(tokens)) for position in range(len(tokens))]
        logprobs = network.logits(tokens, ends).log_softmax(-1)
        if self._reference.mask_token_id is not None:
            logprobs[:, self._reference.mask_token_id] = -torch.inf
        return logprobs

    def _block_end(self, position: int) -> int:
        within = (position + self._offset) % self._width if self._layout.context == "grid" else 0
        return position + self._width - within


def _comparison(number: int, served: SlotLogprob, logprobs: Tensor, best: Tensor) -> Comparison:
    pairs = [(served.token_id, served.logprob), *served.alternatives]
    gaps = [(logprobs[token] - value).abs() for token, value in pairs]
    gaps.append(best - logprobs[served.token_id])
    gap = torch.stack(gaps).max().nan_to_num(torch.inf, torch.inf)
    return Comparison(number, float(gap), int(logprobs.argmax()))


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
    checkpoint, adapter = loading.open_model(settings)
    if adapter:
        raise StartupError(
            f"{adapter.name} holds an adapter, which the reference can't apply; check its base"
        )
    reference = Reference(checkpoint, settings)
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
