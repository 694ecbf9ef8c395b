"""Sampling parameters as the Generation that the scheduler and the worker follow."""

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.algorithms.traits import traits_of
from dllm_backend.errors import InvalidRequest, as_refusal
from dllm_backend.inputs import prompts, seeds
from dllm_backend.inputs.parameters import SamplingParameters
from dllm_backend.inputs.suffix import PromptContext
from dllm_backend.models.family import ModelInfo
from dllm_backend.request import Generation
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_client.protocol import limits


def plan_decoding(
    options: SamplingParameters,
    algorithm: Algorithm,
    max_tokens: int,
    seed_canvas: list[int | None],
    context: PromptContext,
    tokenizer: Tokenizer,
    info: ModelInfo,
) -> Generation:
    def checked(ids: object, field: str) -> list[int]:
        return prompts.checked_ids(ids, info.config.vocab_size, field)

    stops = set(checked(options.stop_token_ids, "stop_token_ids"))
    stops |= set() if options.ignore_eos else info.stop_token_ids | context.stops
    listed = options.logprob_token_ids or seeds.label_tokens(options.labels, tokenizer)
    checked(listed, "logprob_token_ids")
    barred = {info.mask_token_id, *(stops if options.min_tokens else ())}
    if options.diffusion_constrained and barred.issuperset(listed):
        raise InvalidRequest("diffusion_constrained leaves no token that may be written")
    with as_refusal():
        algorithm, sampling = algorithm.adopt(options.sampling)
    traits = traits_of(type(algorithm))
    given = [slot for slot, token in enumerate(seed_canvas) if token is not None]
    is_given = bool(options.template or context.pinned)
    checked(list(options.logit_bias), "logit_bias")
    return Generation(
        algorithm=algorithm,
        max_tokens=max_tokens,
        min_tokens=options.min_tokens,
        stop_token_ids=frozenset(() if options.diffusion_read_only or options.template else stops),
        sampling=sampling,
        max_steps=options.diffusion_max_steps,
        read_only=options.diffusion_read_only,
        seed_canvas=tuple(seed_canvas),
        seed_is_noise=traits.starts_from_noise and not is_given,
        ends_with_seed=bool(options.template),
        pinned=frozenset(given if is_given else options.diffusion_pinned),
        allowed_token_ids=tuple(listed) if options.diffusion_constrained else (),
        logprobs=0 if listed and options.logprobs is None else options.logprobs,
        logprob_token_ids=tuple(listed),
        opens_ahead=traits.opens_ahead,
        logit_bias=tuple(options.logit_bias.items()),
        penalties=options.penalties,
    )


def check_logprob_entries(generation: Generation, samples: int, stream: bool) -> None:
    if generation.logprobs is None:
        return
    # In a single response, a token's own entry counts too.
    entries = (len(generation.logprob_token_ids) or generation.logprobs) + (not stream)
    if (entries := entries * samples * generation.max_tokens) > limits.LOGPROB_ENTRIES:
        raise InvalidRequest(
            f"logprobs times n times max_tokens comes to {entries} entries: "
            f"at most {limits.LOGPROB_ENTRIES}"
        )
