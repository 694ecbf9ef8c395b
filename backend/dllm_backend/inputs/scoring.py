"""Builds the sequence that scores a prompt, before any answer to it starts."""

from dataclasses import replace

from dllm_backend.algorithms.scoring import CausalScoring, MaskedScoring
from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest, TooLong
from dllm_backend.inputs.prompts import PromptContext
from dllm_backend.models.family import ModelInfo
from dllm_backend.request import Generation, Scoring, TextReader
from dllm_client.protocol import limits

CAUSAL_WIDTHS = 32, 128, 512  # few, since each has a table and graphs of its own


def plan_scoring(
    context: PromptContext,
    alternatives: int,
    reader: TextReader,
    info: ModelInfo,
    capacity: Capacity,
    width: int,
) -> Scoring | None:
    """Its own prompt is the first token, and its answer is all the others, if there are any."""
    first, *others = context.prompt
    layouts, length = info.family.layouts, len(others)
    is_causal = "guesses" in layouts
    if is_causal:
        layout = layouts["guesses"]
        if not capacity.has_one_width:
            fitting = [w for w in CAUSAL_WIDTHS if 2 * w <= capacity.max_canvas_rows] or [width]
            width = next((w for w in fitting if w >= length), fitting[-1])
    elif "masks" in layouts:
        # Blocks start with the text, so that no score depends on how much text follows its block.
        layout = replace(layouts["masks"], seeds_first_slot=False, grid_ends_with_prompt=False)
    else:
        raise InvalidRequest(
            f"prompt_logprobs needs a mask to hide a token, and {info.family.name} has none"
        )
    if layout.context == "full":
        width = 1  # the other slots' logits would be computed for nothing
        if length >= limits.SCORED_UNDER_FULL_ATTENTION:
            raise InvalidRequest(
                f"prompt_logprobs takes a pass a token under full attention, so it allows "
                f"{limits.SCORED_UNDER_FULL_ATTENTION} tokens; the prompt has {length + 1}"
            )
    pattern = layout.pattern(width, 1, length)
    if 1 + length > (room := pattern.last_boundary(capacity.max_model_len - len(context.closing))):
        raise TooLong(f"the prompt has {1 + length} tokens, and at most {room} can be scored")
    if not others:
        return None
    generation = Generation(
        CausalScoring() if is_causal else MaskedScoring(),
        max_tokens=length,
        seed_canvas=tuple(others),
        seed_is_noise=True,
        logprobs=alternatives,
        opens_ahead=not is_causal,
    )
    return Scoring(replace(context.spec([first], pattern), reader=reader), generation)
