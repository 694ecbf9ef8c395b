"""Builds a Request from a user's fields. Whatever could never run is refused here."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.algorithms.menu import AlgorithmMenu
from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest
from dllm_backend.layout import Frame
from dllm_backend.models.family import ModelInfo
from dllm_backend.request import Generation, Request, Sample, Sampling
from dllm_backend.text import prompts
from dllm_backend.text.parameters import SamplingParameters, Urgency
from dllm_backend.text.reader import Reader
from dllm_backend.text.tokenizer import Tokenizer
from dllm_backend.validation import brief, parse_fields, unknown_name

PROMPT_FIELDS = ("text_input", "messages", "input_ids", "embedding_request")
FIELDS = (*PROMPT_FIELDS, "sampling_parameters", "stream")
DEFAULT_MAX_TOKENS = 1024
GREEDY_BELOW = 1e-5  # a temperature that small would only overflow the logits
CANVAS_CONTROLS = ("diffusion_max_steps", "diffusion_read_only", "diffusion_seed_canvas")


class RequestBuilder:
    """Takes the input tensors' names as keys, with JSON already parsed. Safe on any thread."""

    def __init__(
        self, info: ModelInfo, capacity: Capacity, tokenizer: Tokenizer, menu: AlgorithmMenu
    ) -> None:
        self.tokenizer = tokenizer
        self._info = info
        self._capacity = capacity
        self._menu = menu

    def __call__(self, fields: Mapping[str, Any]) -> Request:
        try:
            return self._build(fields)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None

    def _build(self, fields: Mapping[str, Any]) -> Request:
        if not isinstance(fields, Mapping):
            raise ValueError(f"the request is {brief(fields)}: it must be a mapping")
        for name in fields.keys() - FIELDS:
            raise ValueError(unknown_name("input", name, FIELDS))
        given = [name for name in PROMPT_FIELDS if fields.get(name) is not None]
        if len(given) != 1:
            raise ValueError(
                f"send exactly one of {', '.join(PROMPT_FIELDS)}; got {', '.join(given) or 'none'}"
            )
        raw = fields.get("sampling_parameters") or {}
        if not isinstance(raw, Mapping):
            raise ValueError(f"sampling_parameters is {brief(raw)}: it must be a JSON object")
        if given == ["embedding_request"]:
            return self._embedding(fields["embedding_request"], raw)
        return self._generation(given[0], fields[given[0]], raw, bool(fields.get("stream")))

    def _embedding(self, request: object, raw: Mapping[str, Any]) -> Request:
        urgency = parse_fields(Urgency, raw, "embedding parameter")
        samples = []
        for item in prompts.embedding_inputs(request):
            if isinstance(item, str):
                tokens = prompts.text_tokens(item, self.tokenizer, "embedding_request input")
            else:
                tokens = self._ids(item, "embedding_request input")
            if not 1 <= len(tokens) <= self._capacity.max_model_len:
                raise ValueError(
                    f"an embedding_request input has {len(tokens)} tokens: "
                    f"1 to {self._capacity.max_model_len} fit"
                )
            frame = self._info.family.layout.frame(self._info.block_size, len(tokens), 0)
            samples.append(Sample(tokens, frame))
        return Request(samples, None, priority=urgency.priority, timeout_s=urgency.timeout_s)

    def _generation(
        self, kind: str, value: object, raw: Mapping[str, Any], stream: bool
    ) -> Request:
        of_rule = {name: raw[name] for name in raw.keys() & self._menu.parameter_names}
        for name in raw.keys() - of_rule.keys() - SamplingParameters.model_fields.keys():
            valid = [*SamplingParameters.model_fields, *self._menu.parameter_names]
            raise ValueError(unknown_name("parameter", name, valid))
        common = {name: raw[name] for name in raw.keys() - of_rule.keys()}
        options = parse_fields(SamplingParameters, common, "parameter")
        rule = self._menu.choose(
            options.algorithm, {k: v for k, v in of_rule.items() if v is not None}
        )
        prompt = self._prompt(kind, value, options)
        frame, max_tokens = self._fit(len(prompt), options)
        generation = self._decoding(options, rule, max_tokens)

        seed = secrets.randbits(64) if options.seed is None else options.seed
        samples = []
        for index in range(options.n):
            reader = Reader(
                self.tokenizer,
                options.stop,
                min_tokens=options.min_tokens,
                skip_special_tokens=options.skip_special_tokens,
                context=prompt[-4:] if kind == "text_input" else (),
            )
            samples.append(Sample(prompt, frame, _noise_key(seed, index), reader))
        return Request(samples, generation, stream, options.priority, options.timeout_s)

    def _prompt(self, kind: str, value: object, options: SamplingParameters) -> list[int]:
        if kind == "messages":
            tokens = prompts.chat_tokens(value, options.chat_template_kwargs, self.tokenizer)
        elif options.chat_template_kwargs:
            raise ValueError(f"chat_template_kwargs needs messages, not {kind}")
        elif kind == "text_input":
            tokens = prompts.text_tokens(value, self.tokenizer, kind)
        else:
            tokens = self._ids(value, kind)
        if not tokens:
            raise ValueError(f"{kind} is empty: a prompt needs at least one token")
        return self._ids(tokens, kind)

    def _fit(self, length: int, options: SamplingParameters) -> tuple[Frame, int]:
        """The sequence's frame and its `max_tokens`, if it can ever run."""
        capacity, layout = self._capacity, self._info.family.layout
        width = options.diffusion_canvas_length or self._info.block_size
        if width > self._info.block_size:
            raise ValueError(
                f"diffusion_canvas_length is {width}: it must be 1 to {self._info.block_size}"
            )
        frame = layout.frame(width, length, 0)
        room = frame.floor(capacity.max_model_len) - length
        seeded = len(options.diffusion_seed_canvas or ())
        if options.diffusion_read_only:
            needed = frame.ceil(length + max(1, seeded)) - length
            rows = length + needed - frame.first_row(frame.canvas_start(length))
            if rows > capacity.max_batch_tokens:
                raise ValueError(
                    f"diffusion_seed_canvas makes a read-only canvas of {rows} rows: "
                    f"a pass holds {capacity.max_batch_tokens}"
                )
            max_tokens = min(needed, options.max_tokens or needed)
        else:
            default = max(DEFAULT_MAX_TOKENS, seeded, options.min_tokens)
            needed = max_tokens = options.max_tokens or max(1, seeded, min(default, room))
        if needed > room:
            asked = (
                f"max_tokens is {needed}" if options.max_tokens else f"the answer needs {needed}"
            )
            raise ValueError(
                f"the prompt has {length} tokens and {asked}: together they must fit "
                f"{length + room} (max_model_len or max_total_tokens, in whole blocks)"
            )
        if options.min_tokens > max_tokens:
            raise ValueError(
                f"min_tokens is {options.min_tokens}: at most max_tokens, {max_tokens}"
            )
        return layout.frame(width, length, max_tokens), max_tokens

    def _decoding(
        self, options: SamplingParameters, rule: Algorithm, max_tokens: int
    ) -> Generation:
        mask = self._info.mask_token_id
        for name in CANVAS_CONTROLS:
            if getattr(options, name) and rule.canvas_kind == "guesses":
                raise ValueError(f"{name} does not apply to {rule.name}, which denoises nothing")
        stops = set(self._ids(options.stop_token_ids, "stop_token_ids"))
        stops |= set() if options.ignore_eos else self._info.stop_token_ids
        listed = tuple(self._ids(options.logprob_token_ids, "logprob_token_ids"))
        barred = {mask, *(stops if options.min_tokens else ())}
        if options.diffusion_constrained and barred.issuperset(listed):
            raise ValueError("diffusion_constrained leaves no token that may be written")
        seed = self._ids(options.diffusion_seed_canvas or [], "diffusion_seed_canvas")
        return Generation(
            rule=rule,
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            stop_token_ids=frozenset(() if options.diffusion_read_only else stops),
            sampling=Sampling(
                options.temperature if options.temperature >= GREEDY_BELOW else 0.0,
                max(options.top_p, 1e-30),  # stays above 0 in float32
                max(0, options.top_k),
                options.min_p,
            ),
            max_steps=options.diffusion_max_steps,
            read_only=options.diffusion_read_only,
            seed_canvas=tuple(None if token == mask else token for token in seed),
            pinned=frozenset(options.diffusion_pinned),
            allowed_token_ids=listed if options.diffusion_constrained else (),
            logprobs=0 if listed and options.logprobs is None else options.logprobs,
            logprob_token_ids=listed,
        )

    def _ids(self, ids: object, field: str) -> list[int]:
        return prompts.checked_ids(ids, self._info.config.vocab_size, field)


def _noise_key(seed: int, sample: int) -> int:
    digest = hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)
