"""The kinds of prompt, each checked and turned into tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

from dllm_backend.errors import InvalidRequest
from dllm_backend.inputs.conversation import read_messages
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.validation import brief, valid_unicode
from dllm_client.protocol import limits


class InputProcessor:
    """Turns one input into prompt tokens. A request picks one with `input_processor`."""

    name: ClassVar[str]
    reads: ClassVar[str] = "text_input"  # or messages, or input_ids

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def tokenize(self, value: Any, chat_template_kwargs: Mapping[str, Any]) -> list[int]:
        """Runs on any thread. A ValueError refuses the request, with its message."""
        raise NotImplementedError


class Bounded(InputProcessor):
    """Gives up on an input once that is sure to be too long."""

    def tokenize(self, value: Any, chat_template_kwargs: Mapping[str, Any]) -> list[int]:
        return self.tokenize_within(value, chat_template_kwargs, limits.TOKENIZED)

    def tokenize_within(self, value: Any, options: Mapping[str, Any], limit: int) -> list[int]:
        raise NotImplementedError


class RawText(Bounded):
    name = "text_input"

    def tokenize_within(self, value: Any, options: Mapping[str, Any], limit: int) -> list[int]:
        return text_tokens(value, self.tokenizer, self.name, limit)


class Chat(Bounded):
    name = reads = "messages"

    def tokenize_within(self, value: Any, options: Mapping[str, Any], limit: int) -> list[int]:
        return self.tokenizer.encode_chat(read_messages(value), options, limit)


class TokenIds(InputProcessor):
    name = reads = "input_ids"

    def tokenize(self, value: Any, chat_template_kwargs: Mapping[str, Any]) -> list[int]:
        return cast(list[int], value)  # every processor's result is checked


def require_open_answer(messages: object) -> None:
    match messages:
        case [*_, {"role": "assistant"}]:
            return
    raise InvalidRequest("continue_final_message needs the last message to be the assistant's")


def text_tokens(text: object, tokenizer: Tokenizer, field: str, limit: int) -> list[int]:
    if not isinstance(text, str):
        raise InvalidRequest(f"{field} is {brief(text)}: it must be a text")
    try:
        valid_unicode(text)
    except ValueError as error:
        raise InvalidRequest(f"{field}: {error}") from None
    return tokenizer.encode(text, limit=limit)


def checked_ids(ids: object, vocab_size: int, field: str) -> list[int]:
    if not isinstance(ids, list):
        raise InvalidRequest(f"{field} is {brief(ids)}: it must be a list of token ids")
    for token in ids:
        if type(token) is not int or not 0 <= token < vocab_size:
            raise InvalidRequest(
                f"{field} holds {brief(token)}: token ids are 0 to {vocab_size - 1}"
            )
    return ids


def embedding_inputs(request: object) -> list[object]:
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
