"""An `embedding_request` as a Request, with a sample for each input."""

from collections.abc import Mapping
from typing import Any

from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest, TooLong
from dllm_backend.inputs import prompts
from dllm_backend.inputs.parameters import Urgency
from dllm_backend.models.family import ModelInfo
from dllm_backend.request import Request, SequenceSpec
from dllm_backend.thread_pool import stop_if_cancelled
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.validation import parse_fields


def embedding_request(
    request: object,
    raw: Mapping[str, Any],
    tokenizer: Tokenizer,
    info: ModelInfo,
    capacity: Capacity,
) -> Request:
    if not capacity.embeds:
        raise InvalidRequest("embedding_request needs the torch worker")
    urgency = parse_fields(Urgency, raw, "embedding parameter")
    items, samples = prompts.embedding_inputs(request), {}
    lengths = [len(item) if isinstance(item, str | list) else 0 for item in items]
    # The longest first, so that one that is too long is refused before the others are read.
    for index in sorted(range(len(items)), key=lengths.__getitem__, reverse=True):
        stop_if_cancelled()
        samples[index] = _sample(items[index], tokenizer, info, capacity.max_model_len)
    in_order = [samples[index] for index in range(len(items))]
    return Request(in_order, None, priority=urgency.priority, timeout_s=urgency.timeout_s)


def _sample(item: object, tokenizer: Tokenizer, info: ModelInfo, limit: int) -> SequenceSpec:
    field = "embedding_request input"
    if isinstance(item, str):
        item = prompts.text_tokens(item, tokenizer, field, limit)
    if isinstance(item, list) and not 1 <= len(item) <= limit:
        kind = TooLong if item else InvalidRequest
        raise kind(f"an {field} has {len(item)} tokens: 1 to {limit} fit")
    tokens = prompts.checked_ids(item, info.config.vocab_size, field)
    return SequenceSpec(tokens, info.layout.pattern(info.block_size, len(tokens), 0))
