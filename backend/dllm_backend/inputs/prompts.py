"""A request's prompt as tokens: its text or its messages, with its tools and its images."""

import hashlib
import json
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest, TooLong, as_refusal
from dllm_backend.images.encoder import ImageEncoder
from dllm_backend.images.parts import count_placeholders, take_images
from dllm_backend.images.placing import place_images
from dllm_backend.inputs.conversation import read_messages
from dllm_backend.inputs.parameters import SamplingParameters
from dllm_backend.layout import AttentionPattern
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.peft import Adapter
from dllm_backend.request import ImageSpan, SequenceSpec
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.tools.choice import ToolUse
from dllm_backend.validation import brief, checked_ids, valid_unicode
from dllm_client.protocol import limits


class InputProcessor:
    """A plugin's way to make prompt tokens. A request picks one with `input_processor`."""

    name: ClassVar[str]
    reads: ClassVar[str] = "text_input"  # or messages, or input_ids

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def tokenize(self, value: Any, chat_template_kwargs: Mapping[str, Any]) -> list[int]:
        """Runs on any thread. A ValueError refuses the request, with its message."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class PromptContext:
    """What stands around an answer."""

    prompt: list[int]
    closing: tuple[int, ...] = ()  # after it, under full attention
    pinned: tuple[int, ...] = ()  # after it, inside its canvas
    hole: int | None = None  # its width, if that is fixed
    stops: frozenset[int] = frozenset()  # more tokens that end it
    images: tuple[ImageSpan, ...] = ()  # in the prompt
    cache_salt: bytes = b""
    adapter: Adapter | None = None
    sealed: int = 0  # leading tokens that see only each other, under full attention

    def spec(self, prompt: list[int], attention: AttentionPattern) -> SequenceSpec:
        salt = self.cache_salt + b"adapter" + self.adapter.key if self.adapter else self.cache_salt
        return SequenceSpec(
            prompt,
            attention,
            closing=self.closing,
            images=self.images,
            cache_salt=salt,
            adapter=self.adapter,
        )


class PromptReader:
    def __init__(
        self,
        info: ModelInfo,
        capacity: Capacity,
        tokenizer: Tokenizer,
        processors: Mapping[str, type[InputProcessor]],
        encoder: ImageEncoder | str,
        max_images: int,
    ) -> None:
        """`encoder` may instead say why there is none."""
        self.tokenizer = tokenizer
        self._info, self._capacity = info, capacity
        self._processors = {name: cls(tokenizer) for name, cls in processors.items()}
        self._encoder, self._max_images = encoder, max_images

    def read(
        self,
        kind: str,
        fields: Mapping[str, Any],
        options: SamplingParameters,
        use: ToolUse | None,
        *,
        must_fit: bool = True,
    ) -> PromptContext:
        """`kind` names the field that holds the prompt."""
        salt = _cache_salt(fields.get("caller"), options.cache_salt)
        processor = self._processor(kind, options.input_processor)
        value, images = take_images(fields[kind]) if kind == "messages" else (fields[kind], [])
        images = self._checked_images(images, fields.get("image"), options)
        if (parts := count_placeholders(value) if kind == "messages" else 0) > len(images):
            raise InvalidRequest(f"messages has {parts} image parts, but {len(images)} images came")
        is_bounded = must_fit and not options.truncate_prompt_tokens
        limit = self._capacity.max_model_len if is_bounded else limits.TOKENIZED
        template_options = self._template_options(kind, value, options, use)
        if processor:
            with as_refusal():
                made = processor.tokenize(value, template_options)
        elif kind == "messages":
            made = self.tokenizer.encode_chat(read_messages(value), template_options, limit)
        elif kind == "text_input":
            made = text_tokens(value, self.tokenizer, kind, limit)
        else:
            made = value
        if isinstance(made, list) and len(made) > limit:
            raise TooLong(f"the prompt has {len(made)} tokens: at most {limit} fit")
        tokens = checked_ids(made, self._info.config.vocab_size, kind)
        if count := options.truncate_prompt_tokens:
            tokens = tokens[-(count if count > 0 else self._room_for_prompt(options)) :]
        if parts and (own := self._info.images) and tokens.count(own.placeholder) < parts:
            raise InvalidRequest(
                "the chat template leaves out an image; put it in a user's message"
            )
        end = len(tokens) - (self._info.family.closing_tokens if kind == "text_input" else 0)
        if end < 1 and not options.suffix:
            raise InvalidRequest(f"{kind} is empty: a prompt needs at least one token")
        prompt, spans = self._with_images(tokens[:end], images, salt)
        return PromptContext(prompt, tuple(tokens[end:]), images=spans, cache_salt=salt)

    def forget_images(self) -> None:
        if not isinstance(self._encoder, str):
            self._encoder.clear_cache()

    def encoding(self, spans: tuple[ImageSpan, ...]) -> Callable[[], Future[None]] | None:
        if not spans or isinstance(self._encoder, str):
            return None
        return partial(self._encoder.start, list(dict.fromkeys(span.image for span in spans)))

    def _room_for_prompt(self, options: SamplingParameters) -> int:
        """The answer's last block must fit whole, and without `max_tokens` it gets one block."""
        block = self._info.block_size
        whole = self._capacity.max_model_len
        usable = whole - whole % block if self._info.layout.context == "grid" else whole
        return max(1, usable - (options.max_tokens or block))

    def _processor(self, kind: str, name: str | None) -> InputProcessor | None:
        usable = {name: own for name, own in self._processors.items() if own.reads == kind}
        if name and name != kind and name not in usable:
            names = ", ".join([kind, *usable])
            raise InvalidRequest(f"input_processor is {brief(name)}: {kind} can use {names}")
        return usable.get(name or "")

    def _template_options(
        self, kind: str, value: object, options: SamplingParameters, use: ToolUse | None
    ) -> dict[str, Any]:
        for name in ("chat_template_kwargs", "continue_final_message"):
            if getattr(options, name) and kind != "messages":
                raise InvalidRequest(f"{name} needs messages, not {kind}")
        if options.suffix and kind == "messages":
            raise InvalidRequest("suffix needs text_input or input_ids, not messages")
        template_options = {**self._info.family.template_defaults, **options.chat_template_kwargs}
        if use:
            if "tools" in options.chat_template_kwargs:
                raise InvalidRequest("tools can't be combined with tools in chat_template_kwargs")
            template_options["tools"] = use.shown
        if options.continue_final_message:
            require_open_answer(value)
            template_options["continue_final_message"] = True
        return template_options

    def _checked_images(
        self, in_messages: list[tuple[str, str]], tensor: object, options: SamplingParameters
    ) -> list[tuple[str, str]]:
        listed = [] if tensor is None else tensor
        if not isinstance(listed, list) or not all(isinstance(item, str) for item in listed):
            raise InvalidRequest(f"image is {brief(tensor)}: it must be a list of texts in base64")
        if listed and in_messages:
            raise InvalidRequest("image can't be combined with image_url parts in messages")
        images = in_messages or [(f"image[{index}]", item) for index, item in enumerate(listed)]
        if not images:
            return images
        if isinstance(self._encoder, str):
            raise InvalidRequest(
                f"{images[0][0]}: this server takes no images, since {self._encoder}"
            )
        if len(images) > self._max_images:
            raise InvalidRequest(
                f"the request has {len(images)} images: max_images is {self._max_images}"
            )
        if options.suffix or options.prompt_logprobs is not None or options.truncate_prompt_tokens:
            raise InvalidRequest(
                "images can't be combined with suffix, prompt_logprobs or truncate_prompt_tokens"
            )
        return images

    def _with_images(
        self, tokens: list[int], images: list[tuple[str, str]], salt: bytes
    ) -> tuple[list[int], tuple[ImageSpan, ...]]:
        if isinstance(self._encoder, str):
            return tokens, ()
        capacity = self._capacity
        prompt, spans = place_images(
            tokens, images, self._encoder.processor, capacity.max_model_len, salt
        )
        rows = max((span.end - span.start for span in spans if span.two_way), default=0)
        if rows > capacity.max_batch_tokens:
            raise InvalidRequest(
                f"an image has {rows} rows that must share a pass, "
                f"and max_batch_tokens is {capacity.max_batch_tokens}"
            )
        return prompt, spans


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


def _cache_salt(caller: object, given: str | None) -> bytes:
    return hashlib.sha256(json.dumps([caller, given]).encode()).digest() if caller or given else b""
