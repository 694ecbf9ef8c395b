"""An `embedding_request` as an EmbeddingRequest, with a sequence for each input."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest, TooLong
from dllm_backend.inputs.adapters import AdapterRegistry
from dllm_backend.inputs.parameters import EmbeddingParameters
from dllm_backend.inputs.prompts import text_tokens
from dllm_backend.models.family import ModelInfo
from dllm_backend.request import EmbeddingRequest, SequenceSpec
from dllm_backend.thread_pool import stop_if_cancelled
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.validation import brief, checked_ids, parse_fields
from dllm_client.protocol import limits


def embedding_request(
    request: object,
    raw: Mapping[str, Any],
    tokenizer: Tokenizer,
    info: ModelInfo,
    capacity: Capacity,
    adapters: AdapterRegistry,
) -> EmbeddingRequest:
    if not capacity.embeds:
        raise InvalidRequest("embedding_request needs the torch worker")
    options = parse_fields(EmbeddingParameters, raw, "embedding parameter")
    items, adapter = _inputs_of(request), adapters.choose(options.lora_name)
    longest, kept = capacity.max_model_len, options.truncate_prompt_tokens
    kept = longest if kept == -1 else kept
    samples = {}
    lengths = [len(item) if isinstance(item, str | list) else 0 for item in items]
    # The longest first, so that one that is too long is refused before the others are read.
    for index in sorted(range(len(items)), key=lengths.__getitem__, reverse=True):
        stop_if_cancelled()
        samples[index] = _sample(items[index], tokenizer, info, longest, kept)
    in_order = [replace(samples[index], adapter=adapter) for index in range(len(items))]
    return EmbeddingRequest(in_order, priority=options.priority, timeout_s=options.timeout_s)


def _sample(
    item: object, tokenizer: Tokenizer, info: ModelInfo, limit: int, kept: int | None
) -> SequenceSpec:
    """As in vLLM, truncation keeps the start of a text to embed, and the end of a prompt."""
    field = "embedding_request input"
    if isinstance(item, str):
        item = text_tokens(item, tokenizer, field, limits.TOKENIZED if kept else limit)
    if isinstance(item, list) and kept and len(item) > kept:
        closing = min(kept, info.family.closing_tokens)
        item = item[: kept - closing] + item[len(item) - closing :]
    if isinstance(item, list) and not 1 <= len(item) <= limit:
        kind = TooLong if item else InvalidRequest
        raise kind(f"an {field} has {len(item)} tokens: 1 to {limit} fit")
    tokens = checked_ids(item, info.config.vocab_size, field)
    return SequenceSpec(tokens, info.layout.pattern(info.block_size, len(tokens), 0))


def _inputs_of(request: object) -> list[object]:
    """Each item is then a text or a list of token ids."""
    if not isinstance(request, dict) or "input" not in request:
        raise InvalidRequest(f'embedding_request is {brief(request)}: it must be {{"input": ...}}')
    for key, value in request.items():
        # Triton's vLLM backend takes pooling_params, and its clients send them empty.
        if key != "input" and (key != "pooling_params" or value):
            raise InvalidRequest(f"embedding_request has the unsupported key {brief(key)}")
    inputs = request["input"]
    if not isinstance(inputs, list) or not inputs or isinstance(inputs[0], int):
        return [inputs]
    if len(inputs) > limits.EMBEDDING_INPUTS:
        raise InvalidRequest(
            f"embedding_request has {len(inputs)} inputs: at most {limits.EMBEDDING_INPUTS}"
        )
    return inputs
