"""A request's prompt as tokens: its text or its messages, with its tools and its images."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest, TooLong, as_refusal
from dllm_backend.images.encoder import ImageEncoder
from dllm_backend.images.parts import count_placeholders, take_images
from dllm_backend.images.placing import place_images
from dllm_backend.inputs import prompts
from dllm_backend.inputs.parameters import SamplingParameters
from dllm_backend.inputs.suffix import PromptContext
from dllm_backend.models.family import ModelInfo
from dllm_backend.request import ImageSpan
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.tools.choice import ToolUse
from dllm_backend.validation import brief
from dllm_client.protocol import limits


class PromptReader:
    def __init__(
        self,
        info: ModelInfo,
        capacity: Capacity,
        tokenizer: Tokenizer,
        processors: Mapping[str, type[prompts.InputProcessor]],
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
        salt: bytes = b"",
    ) -> PromptContext:
        """`kind` names the field that holds the prompt."""
        usable = {name: p for name, p in self._processors.items() if p.reads == kind}
        if (processor := usable.get(options.input_processor or kind)) is None:
            name = brief(options.input_processor)
            raise InvalidRequest(f"input_processor is {name}: {kind} can use {', '.join(usable)}")
        value, images = take_images(fields[kind]) if kind == "messages" else (fields[kind], [])
        images = self._checked_images(images, fields.get("image"), options)
        if (parts := count_placeholders(value) if kind == "messages" else 0) > len(images):
            raise InvalidRequest(f"messages has {parts} image parts, but {len(images)} images came")
        limit = self._capacity.max_model_len if must_fit else limits.TOKENIZED
        template_options = self._template_options(kind, value, options, use)
        # A plugin may cut its tokens short, so only our own processors are told what fits.
        if type(processor) in (prompts.RawText, prompts.Chat):
            made = cast(prompts.Bounded, processor).tokenize_within(value, template_options, limit)
        else:
            with as_refusal():
                made = processor.tokenize(value, template_options)
        if isinstance(made, list) and len(made) > limit:
            raise TooLong(f"the prompt has {len(made)} tokens: at most {limit} fit")
        tokens = prompts.checked_ids(made, self._info.config.vocab_size, kind)
        if parts and (own := self._info.images) and tokens.count(own.placeholder) < parts:
            raise InvalidRequest(
                "the chat template leaves out an image; put it in a user's message"
            )
        end = len(tokens) - (self._info.family.closing_tokens if kind == "text_input" else 0)
        if end < 1 and not options.suffix:
            raise InvalidRequest(f"{kind} is empty: a prompt needs at least one token")
        prompt, spans = self._with_images(tokens[:end], images, salt)
        return PromptContext(prompt, tuple(tokens[end:]), images=spans)

    def encoding(self, spans: tuple[ImageSpan, ...]) -> Callable[[], Future[None]] | None:
        if not spans or isinstance(self._encoder, str):
            return None
        return partial(self._encoder.start, list(dict.fromkeys(span.image for span in spans)))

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
            prompts.require_open_answer(value)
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
        if options.suffix or options.prompt_logprobs is not None:
            raise InvalidRequest("images can't be combined with suffix or prompt_logprobs")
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
