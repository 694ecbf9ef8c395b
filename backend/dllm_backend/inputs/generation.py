"""From a request's parameters to the Generation that the scheduler and the worker follow."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dllm_backend.algorithms.base import Algorithm, traits_of
from dllm_backend.algorithms.registry import AlgorithmRegistry
from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest, TooLong, as_refusal
from dllm_backend.inputs.infill import label_tokens
from dllm_backend.inputs.parameters import SamplingParameters
from dllm_backend.inputs.prompts import PromptContext
from dllm_backend.layout import AttentionPattern, Layout
from dllm_backend.logits_processors.base import LogitsProcessor, RequestView
from dllm_backend.models.family import ModelInfo
from dllm_backend.request import DraftStates, Generation, ProcessorUse
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.validation import Fields, checked_ids, parse_fields, unknown_name
from dllm_client.protocol import limits

DEFAULT_MAX_TOKENS = 1024
DENOISING_CONTROLS = ("diffusion_max_steps", "diffusion_read_only", "diffusion_seed_canvas")


class Options(NamedTuple):
    common: SamplingParameters
    algorithm: Algorithm
    processors: dict[type[LogitsProcessor], Fields]  # the parameters of each


class ParameterReader:
    """Gives each key to whatever declares it: SamplingParameters, an algorithm or a processor."""

    def __init__(
        self,
        algorithms: AlgorithmRegistry,
        processors: Iterable[type[LogitsProcessor]],
        max_model_len: int,
    ) -> None:
        self.algorithms, self._max_model_len = algorithms, max_model_len
        by_name = sorted(processors, key=lambda kind: kind.name)
        self._defaults = {kind: kind.Parameters() for kind in by_name}
        self._common = frozenset(SamplingParameters.model_fields)
        self._of_processors = {name for k in self._defaults for name in k.Parameters.model_fields}
        self.names = sorted(self._common | self._of_processors | algorithms.parameter_names)

    def read(self, raw: Mapping[str, Any]) -> Options:
        others = raw.keys() - self._common - self._of_processors
        for name in others - self.algorithms.parameter_names:
            raise InvalidRequest(unknown_name("parameter", name, self.names))
        for name in ("diffusion_seed_canvas", "diffusion_pinned"):
            if isinstance(slots := raw.get(name), list) and len(slots) > self._max_model_len:
                raise InvalidRequest(
                    f"{name} has {len(slots)} items: at most max_model_len, {self._max_model_len}"
                )
        common = parse_fields(SamplingParameters, _among(raw, self._common), "parameter")
        processors = self._defaults.copy()
        for kind in processors if self._of_processors & raw.keys() else ():
            own = _among(raw, kind.Parameters.model_fields)
            processors[kind] = parse_fields(kind.Parameters, own, "parameter")
        own = {name: raw[name] for name in others if raw[name] is not None}
        algorithm = self.algorithms.choose(common.algorithm, own)
        for name in DENOISING_CONTROLS:
            if getattr(common, name) and not traits_of(type(algorithm)).denoises:
                raise InvalidRequest(
                    f"{name} does not apply to {algorithm.name}, which denoises nothing. "
                    "Reading a canvas, as `classify` does, needs a diffusion model"
                )
        return Options(common, algorithm, processors)


def size_sequence(
    options: SamplingParameters,
    context: PromptContext,
    layout: Layout,
    capacity: Capacity,
    *,
    width: int,
    seeded: int,
) -> tuple[AttentionPattern, int]:
    """Returns the sequence's pattern and its `max_tokens`. `seeded` is in slots."""
    prompt, longest = len(context.prompt), capacity.max_model_len - len(context.closing)
    pattern = layout.pattern(width, prompt, seeded or width)
    room = pattern.last_boundary(longest) - prompt
    if options.max_tokens == 0:
        return pattern, 0  # the prompt is only scored
    if options.diffusion_read_only:
        end = pattern.canvas_end(prompt, seeded)
        rows = end - pattern.first_row(pattern.last_boundary(prompt))
        if rows > capacity.max_batch_tokens:
            raise InvalidRequest(
                f"diffusion_read_only makes a canvas of {rows} rows: "
                f"a pass holds {capacity.max_batch_tokens}"
            )
        needed = end - prompt
    elif context.hole:
        needed = context.hole
    elif options.template:
        needed = seeded
    else:
        default = max(_default_max_tokens(options, pattern, room), options.min_tokens)
        needed = options.max_tokens or max(1, seeded, min(default, room))
    if options.cut_max_tokens_to_fit and needed == options.max_tokens:
        needed = max(1, min(needed, room))
    if needed > room:
        asked = "max_tokens is" if needed == options.max_tokens else "the answer needs"
        raise TooLong(
            f"the prompt has {prompt} tokens and {asked} {needed}: together they must fit "
            f"{prompt + room} (max_model_len or max_total_tokens, in whole blocks)"
        )
    max_tokens = min(needed, options.max_tokens or needed, seeded if options.template else needed)
    if options.min_tokens > max_tokens:
        raise InvalidRequest(
            f"min_tokens is {options.min_tokens}: at most max_tokens, {max_tokens}"
        )
    return layout.pattern(width, prompt, needed, context.sealed), max_tokens


def _default_max_tokens(options: SamplingParameters, pattern: AttentionPattern, room: int) -> int:
    """Under full attention every pass pays for the whole of it, and the answer depends on it."""
    if not options.fill_context or not pattern.keeps_context:
        return DEFAULT_MAX_TOKENS
    if options.logprobs is None and not options.logprob_token_ids and not options.labels:
        return room
    listed = len(options.logprob_token_ids) or 2 * len(options.labels) or options.logprobs or 0
    return max(DEFAULT_MAX_TOKENS, limits.LOGPROB_ENTRIES // (options.n * (1 + listed)))


def plan_generation(
    parsed: Options,
    max_tokens: int,
    seed_canvas: list[int | None],
    context: PromptContext,
    tokenizer: Tokenizer,
    info: ModelInfo,
) -> Generation:
    options, vocab_size = parsed.common, info.config.vocab_size
    stops = set(checked_ids(options.stop_token_ids, vocab_size, "stop_token_ids"))
    stops |= set() if options.ignore_eos else info.stop_token_ids | context.stops
    listed = options.logprob_token_ids or label_tokens(options.labels, tokenizer)
    checked_ids(listed, vocab_size, "logprob_token_ids")
    barred = {info.mask_token_id, *(stops if options.min_tokens else ())}
    if options.diffusion_constrained and barred.issuperset(listed):
        raise InvalidRequest("diffusion_constrained leaves no token that may be written")
    with as_refusal():
        algorithm, sampling = parsed.algorithm.adopt(options.sampling)
    is_processed, traits = options.logprobs_mode == "processed_logprobs", traits_of(type(algorithm))
    if is_processed and algorithm.canvas_kind == "noise":
        raise InvalidRequest(
            f"logprobs_mode is processed_logprobs, but {algorithm.name} draws none of the tokens "
            "that it returns; use raw_logprobs"
        )
    given = [slot for slot, token in enumerate(seed_canvas) if token is not None]
    is_given = bool(options.template or context.pinned)
    generation = Generation(
        algorithm=algorithm,
        max_tokens=max_tokens,
        min_tokens=options.min_tokens,
        stop_token_ids=frozenset(() if options.diffusion_read_only or options.template else stops),
        writes_stop_token=options.include_stop_str_in_output and not options.grammar_field,
        sampling=sampling,
        max_steps=options.diffusion_max_steps,
        read_only=options.diffusion_read_only,
        seed_canvas=tuple(seed_canvas),
        seed_is_noise=algorithm.canvas_kind == "noise" and not is_given,
        ends_with_seed=bool(options.template),
        pinned=frozenset(given if is_given else options.diffusion_pinned),
        allowed_token_ids=tuple(listed) if options.diffusion_constrained else (),
        logprobs=0 if listed and options.logprobs is None else options.logprobs,
        logprob_token_ids=tuple(listed),
        processed_logprobs=is_processed,
        emits_full_blocks=options.emit_full_blocks and traits.denoises,
        opens_ahead=traits.opens_ahead,
    )
    uses = []
    for kind, own in parsed.processors.items():
        sizes = kind.sizes_for(RequestView(own, generation, context.prompt), vocab_size)
        if sizes is not None:
            uses.append(ProcessorUse(kind, own, sizes))
    return replace(generation, processors=tuple(uses)) if uses else generation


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


def choose_drafts(
    asked: DraftStates | None,
    default: DraftStates,
    algorithm: Algorithm,
    grammar_field: str | None,
    capacity: Capacity,
) -> DraftStates:
    """Where drafts can't apply, a number that was asked for is refused, and all else means 0."""
    if not capacity.takes_drafts:
        obstacle = "the sglang worker"
    elif not traits_of(type(algorithm)).can_be_captured:
        obstacle = f"{algorithm.name}, which is a plugin without can_be_captured"
    elif algorithm.canvas_kind != "masks":
        obstacle = (
            f"{algorithm.name}, whose canvas starts from {algorithm.canvas_kind} and not from masks"
        )
    elif capacity.window:
        obstacle = "layers that keep only a sliding window"
    elif grammar_field:
        obstacle = f"the grammar of {grammar_field}"
    else:
        return default if asked is None else asked
    if asked and asked != "auto":
        raise InvalidRequest(f"draft_states is {asked}: drafts don't work with {obstacle}")
    return 0


def _among(raw: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in raw.items() if name in names}
