"""Sizes a sequence, and refuses one that could never run."""

from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest, TooLong
from dllm_backend.inputs.parameters import SamplingParameters
from dllm_backend.layout import AttentionPattern, Layout

DEFAULT_MAX_TOKENS = 1024


def size_sequence(
    options: SamplingParameters,
    layout: Layout,
    capacity: Capacity,
    *,
    width: int,
    prompt: int,
    seeded: int,
    closing: int,
    hole: int | None,
) -> tuple[AttentionPattern, int]:
    """Takes lengths in tokens. Returns the sequence's pattern and its `max_tokens`."""
    longest = capacity.max_model_len - closing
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
    elif hole:
        needed = hole
    elif options.template:
        needed = seeded
    else:
        default = max(DEFAULT_MAX_TOKENS, options.min_tokens)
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
    return layout.pattern(width, prompt, needed), max_tokens
