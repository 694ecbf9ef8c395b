"""Text that a request fixes around its answer, as a template or a suffix, and labels to read."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from dllm_backend.errors import InvalidRequest, TooLong
from dllm_backend.inputs.parameters import SamplingParameters
from dllm_backend.inputs.prompts import PromptContext
from dllm_backend.layout import Layout
from dllm_backend.tokenizer.tokenizer import FIM_MARKERS, Tokenizer
from dllm_backend.validation import brief

HOLE = re.compile(r"\{\{([0-9]{1,9})\}\}")
DEFAULT_HOLE = 16  # tokens; OpenAI's default for a completion
FIM_ENDINGS = ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|endoftext|>", *FIM_MARKERS)


def template_slots(
    template: str, tokenizer: Tokenizer, limit: int, prompt: Sequence[int]
) -> list[int | None]:
    """The template's own tokens, with None for each slot of a hole."""
    parts = HOLE.split(template, limit + 1)
    texts, widths = parts[::2], list(map(int, parts[1::2]))
    if not widths or min(widths) < 1 or sum(widths) > limit:
        raise InvalidRequest(
            f"template is {brief(template)}: it needs holes written {{{{N}}}}, "
            f"each at least 1 token wide and together at most {limit}"
        )
    check_length(texts, tokenizer, "template", limit)
    slots: list[int | None] = []
    for text, width in zip(texts, [*widths, 0], strict=True):
        starts_text = not slots and tokenizer.special_ids.issuperset(prompt)
        slots += [
            *verbatim(text, tokenizer.encode_plain, tokenizer, "template", starts_text),
            *[None] * width,
        ]
    return slots


def check_length(texts: list[str], tokenizer: Tokenizer, field: str, limit: int) -> None:
    """Refuses early what is far too long, since `verbatim` may encode it several times."""
    try:
        tokenizer.encode("".join(texts), limit=limit)
    except TooLong:
        raise InvalidRequest(
            f"{field} has more than {limit} tokens, which is the most that fit"
        ) from None


def label_tokens(labels: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    """Each label's spellings as one token: with a space before it, without, or both."""
    tokens = []
    for label in labels:
        spellings = [tokenizer.encode_plain(space + label.strip()) for space in ("", " ")]
        single = [s[0] for s in spellings if tokenizer.decode(s[:1]).strip() == label.strip() != ""]
        if not single:
            raise InvalidRequest(
                f"labels holds {brief(label)}: a label must be a single token, spelled as it is"
            )
        tokens += single
    return list(dict.fromkeys(tokens))


def verbatim(
    text: str,
    encode: Callable[[str], list[int]],
    tokenizer: Tokenizer,
    field: str,
    starts_text: bool = False,
) -> list[int]:
    """Tokenizers may add a space to a text. After a lead, which is dropped again, they add none."""
    contexts = [encode("a")]
    for before, lead in product([[], *contexts] if starts_text else contexts, ("", "a", "\n", "0")):
        tokens = encode(lead + text)[len(encode(lead)) :]
        if tokenizer.decode(before + tokens) == tokenizer.decode(before) + text:
            return tokens
    raise InvalidRequest(f"{field} holds {brief(text)}, which the tokenizer would change")


def with_suffix(
    context: PromptContext,
    options: SamplingParameters,
    tokenizer: Tokenizer,
    layout: Layout,
    width: int,
) -> PromptContext:
    prompt, hole, ids = context.prompt, options.max_tokens or DEFAULT_HOLE, tokenizer.added_ids
    after = verbatim(options.suffix, tokenizer.encode_inert, tokenizer, "suffix")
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
