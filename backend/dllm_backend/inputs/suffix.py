"""Fill in the middle: shows the model the text after its answer, in a way that it can see."""

from dataclasses import replace

from dllm_backend.errors import InvalidRequest
from dllm_backend.inputs import seeds
from dllm_backend.inputs.prompts import PromptContext
from dllm_backend.layout import Layout
from dllm_backend.tokenizer.tokenizer import FIM_MARKERS, Tokenizer

DEFAULT_HOLE = 16  # tokens; OpenAI's default for a completion
FIM_ENDINGS = ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|endoftext|>", *FIM_MARKERS)


def with_suffix(
    context: PromptContext,
    suffix: str,
    tokenizer: Tokenizer,
    layout: Layout,
    *,
    width: int,
    max_tokens: int | None,
) -> PromptContext:
    prompt, hole, ids = context.prompt, max_tokens or DEFAULT_HOLE, tokenizer.added_ids
    after = seeds.verbatim(suffix, tokenizer.encode_inert, tokenizer, "suffix")
    if layout.context == "full" and prompt:
        return replace(context, closing=(*after, *context.closing), hole=hole)
    if ids.keys() >= set(FIM_MARKERS):
        first, second, third = (ids[marker] for marker in FIM_MARKERS)
        stops = frozenset(ids[marker] for marker in FIM_ENDINGS if marker in ids)
        return replace(
            context, prompt=[first, *prompt, second, *after, third], closing=(), stops=stops
        )
    if not prompt:
        raise InvalidRequest("the text before suffix is empty: this model needs at least one token")
    if layout.context == "causal" and not layout.two_way_canvas:
        raise InvalidRequest(
            "suffix can't be seen: this model reads from left to right, and has no tokens for "
            "filling in the middle"
        )
    seen = layout.pattern(width, len(prompt), hole).canvas_end(len(prompt)) - len(prompt)
    if hole + len(after) > seen:
        raise InvalidRequest(
            f"suffix can't be seen: it has {len(after)} tokens and the answer {hole}, but this "
            f"model sees only {seen} ahead, and has no tokens for filling in the middle"
        )
    return replace(context, closing=(), pinned=tuple(after), hole=hole)
