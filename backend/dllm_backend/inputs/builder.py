"""Builds a Request from a user's fields. Whatever could never run is refused here."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.algorithms.registry import AlgorithmRegistry
from dllm_backend.algorithms.traits import traits_of
from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest
from dllm_backend.grammar.compiler import GrammarCompiler
from dllm_backend.inputs import prompts, seeds
from dllm_backend.inputs.answer_form import AnswerForm
from dllm_backend.inputs.decoding import check_logprob_entries, plan_decoding
from dllm_backend.inputs.drafting import choose_drafts
from dllm_backend.inputs.embeddings import embedding_request
from dllm_backend.inputs.parameters import Lookup, SamplingParameters
from dllm_backend.inputs.prompt_reader import PromptReader
from dllm_backend.inputs.scoring import plan_scoring
from dllm_backend.inputs.sizing import size_sequence
from dllm_backend.inputs.suffix import PromptContext, with_suffix
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.fingerprint import ModelIdentity
from dllm_backend.request import Generation, Request, Scoring, SequenceSpec
from dllm_backend.settings import Settings
from dllm_backend.tools.choice import ToolUse, read_tools
from dllm_backend.tools.thoughts import Place
from dllm_backend.validation import brief, parse_fields, unknown_name
from dllm_client.protocol import limits
from dllm_client.protocol.tensors import IDENTIFY

PROMPT_FIELDS = ("text_input", "messages", "input_ids", "embedding_request")
FIELDS = (
    *PROMPT_FIELDS,
    "tokenize_request",
    "tools",
    "image",
    "sampling_parameters",
    "stream",
    "return_canvas",
    "caller",  # a digest of the request's API key
)
DENOISING_CONTROLS = ("diffusion_max_steps", "diffusion_read_only", "diffusion_seed_canvas")


class RequestBuilder:
    """Takes the input tensors' names as keys, with JSON already parsed. Safe on any thread."""

    def __init__(
        self,
        info: ModelInfo,
        capacity: Capacity,
        reader: PromptReader,
        algorithms: AlgorithmRegistry,
        settings: Settings,
        identity: ModelIdentity,
    ) -> None:
        self.identity = identity
        self._settings = settings
        self.tokenizer = tokenizer = reader.tokenizer
        self.info = info
        self._capacity = capacity
        self._algorithms = algorithms
        self._parameter_names = [*SamplingParameters.model_fields, *algorithms.parameter_names]
        self._reader = reader
        self._grammars = GrammarCompiler(
            tokenizer.to_json, info.config.vocab_size, info.stop_token_ids
        )

    def prepare(self) -> None:
        """Does what would otherwise stall every stream at the first request that needs it."""
        self.tokenizer.prepare()
        self._grammars.prepare()

    def __call__(self, fields: Mapping[str, Any]) -> Request:
        if not isinstance(fields, Mapping):
            raise InvalidRequest(f"the request is {brief(fields)}: it must be a mapping")
        for name in fields.keys() - FIELDS:
            raise InvalidRequest(unknown_name("input", name, FIELDS))
        raw = fields.get("sampling_parameters") or {}
        if not isinstance(raw, Mapping):
            raise InvalidRequest(f"sampling_parameters is {brief(raw)}: it must be a JSON object")
        if raw.get(IDENTIFY):
            facts = {**self.identity.describe(), "parameters": self._parameter_names}
            return Request([], None, reply=json.dumps(facts))
        raw = self.identity.check(raw)
        given = [name for name in PROMPT_FIELDS if fields.get(name) is not None]
        is_lookup = fields.get("tokenize_request") is not None
        if len(given) != 1 and not is_lookup:
            raise InvalidRequest(
                f"send exactly one of {', '.join(PROMPT_FIELDS)}; got {', '.join(given) or 'none'}"
            )
        if fields.get("tools") and given != ["messages"]:
            raise InvalidRequest("tools needs messages")
        if fields.get("image") and given in ([], ["embedding_request"]):
            raise InvalidRequest("image needs text_input, input_ids or messages")
        if is_lookup:
            return Request([], None, reply=self._look_up(fields, given, self._parse(raw)[0]))
        if given == ["embedding_request"]:
            return embedding_request(
                fields["embedding_request"], raw, self.tokenizer, self.info, self._capacity
            )

        options, algorithm = self._parse(raw)
        use = read_tools(fields.get("tools"), options.tool_choice, options.parallel_tool_calls)
        salt = _cache_salt(fields.get("caller"), options.cache_salt)
        context = self._reader.read(given[0], fields, options, use, salt=salt)
        samples, generation = self._generation(fields[given[0]], context, options, algorithm, use)
        stream = bool(fields.get("stream"))
        check_logprob_entries(generation, len(samples), stream)
        return Request(
            samples,
            generation,
            stream,
            options.priority,
            options.timeout_s,
            watched=stream and bool(fields.get("return_canvas")),
            encode_images=self._reader.encoding(context.images),
            scoring=self._scoring(fields[given[0]], context, options),
            cache_salt=salt,
        )

    def _look_up(
        self, fields: Mapping[str, Any], given: list[str], options: SamplingParameters
    ) -> str:
        request, tokenizer = fields["tokenize_request"], self.tokenizer
        if not isinstance(request, dict):
            raise InvalidRequest(f"tokenize_request is {brief(request)}: it must be a JSON object")
        asked = parse_fields(Lookup, request, "tokenize_request key")
        if given == ["messages"] and not asked.model_fields_set:
            use = read_tools(fields.get("tools"), options.tool_choice, options.parallel_tool_calls)
            tokens = self._reader.read("messages", fields, options, use, must_fit=False).prompt
        elif given:
            raise InvalidRequest(f"this tokenize_request can't be combined with {given[-1]}")
        elif asked.prompt is not None:
            tokens = tokenizer.encode(asked.prompt, add_special_tokens=asked.add_special_tokens)
        else:
            tokens = self._ids(asked.tokens or [], "tokens")
        facts = {
            "first_token": tokenizer.decode(tokens[:1]),
            "max_model_len": self._capacity.max_model_len,
            "eos_token": tokenizer.pretrained.eos_token,
            "bos_token": tokenizer.pretrained.bos_token,
            "denoises": traits_of(type(self._algorithms.default)).denoises,
        }
        return json.dumps({"tokens": tokens, "text": self._text(tokens, options), **facts})

    def _parse(self, raw: Mapping[str, Any]) -> tuple[SamplingParameters, Algorithm]:
        common = {name: raw[name] for name in raw.keys() & SamplingParameters.model_fields.keys()}
        for name in raw.keys() - common.keys() - self._algorithms.parameter_names:
            raise InvalidRequest(unknown_name("parameter", name, self._parameter_names))
        for name in ("diffusion_seed_canvas", "diffusion_pinned"):
            slots, limit = common.get(name), self._capacity.max_model_len
            if isinstance(slots, list) and len(slots) > limit:
                raise InvalidRequest(
                    f"{name} has {len(slots)} items: at most max_model_len, {limit}"
                )
        options = parse_fields(SamplingParameters, common, "parameter")
        own = {name: raw[name] for name in raw.keys() - common.keys() if raw[name] is not None}
        algorithm = self._algorithms.choose(options.algorithm, own)
        for name in DENOISING_CONTROLS:
            if getattr(options, name) and not traits_of(type(algorithm)).denoises:
                raise InvalidRequest(
                    f"{name} does not apply to {algorithm.name}, which denoises nothing"
                )
        return options, algorithm

    def _generation(
        self,
        given: object,
        context: PromptContext,
        options: SamplingParameters,
        algorithm: Algorithm,
        use: ToolUse | None,
    ) -> tuple[list[SequenceSpec], Generation]:
        tokenizer, text_prompt = self.tokenizer, context.prompt
        layout = self.info.family.layouts[algorithm.canvas_kind]
        layout = replace(layout, approximate_cache=self._settings.approximate_cache)
        width = self._width(options.diffusion_canvas_length)
        if options.suffix:
            seeds.check_length([options.suffix], tokenizer, "suffix", self._capacity.max_model_len)
            context = with_suffix(
                context,
                options.suffix,
                tokenizer,
                layout,
                width=width,
                max_tokens=options.max_tokens,
            )
        prompt, seed_canvas = context.prompt, self._seed_canvas(options, context)
        pattern, max_tokens = size_sequence(
            options,
            layout,
            self._capacity,
            width=width,
            prompt=len(prompt),
            seeded=len(seed_canvas),
            closing=len(context.closing),
            hole=context.hole,
        )
        generation = plan_decoding(
            options, algorithm, max_tokens, seed_canvas, context, tokenizer, self.info
        )
        form = AnswerForm(tokenizer, options, use, self._place(prompt, options, use))
        field, count = form.grammar_field, options.n
        default = self._settings.draft_states
        if drafts := choose_drafts(options.draft_states, default, algorithm, field, self._capacity):
            generation = replace(generation, draft_states=drafts)
        if field and context.pinned:
            raise InvalidRequest(f"{field} can't be combined with a suffix inside the canvas")
        grammars = self._grammars.compile(form.grammar(), field, count) if field else [None] * count
        seed = secrets.randbits(64) if options.seed is None else options.seed
        offset = None
        if generation.logprobs is not None:
            offset = len(given if isinstance(given, str) else self._text(text_prompt, options))
        readers = form.readers(text_prompt, offset)
        return [
            SequenceSpec(
                prompt,
                pattern,
                _noise_key(seed, index),
                reader,
                grammar,
                context.closing,
                context.images,
            )
            for index, (reader, grammar) in enumerate(zip(readers, grammars, strict=True))
        ], generation

    def _scoring(
        self, given: object, context: PromptContext, options: SamplingParameters
    ) -> Scoring | None:
        if options.prompt_logprobs is None:
            return None
        if (entries := len(context.prompt) * options.prompt_logprobs) > limits.LOGPROB_ENTRIES:
            raise InvalidRequest(
                f"prompt_logprobs times prompt tokens is {entries}: "
                f"at most {limits.LOGPROB_ENTRIES}"
            )
        # Offsets count in a text as it was sent: with its markers, and without one put before it.
        skips = options.skip_special_tokens and not isinstance(given, str)
        plain = SamplingParameters(skip_special_tokens=skips)
        first = self._text(context.prompt[:1], plain)
        offset = 0 if isinstance(given, str) and not given.startswith(first) else len(first)
        (reader,) = AnswerForm(self.tokenizer, plain, None, None).readers(
            context.prompt[:1], offset
        )
        width = self._width(options.diffusion_canvas_length)
        return plan_scoring(
            context, options.prompt_logprobs, reader, self.info, self._capacity, width
        )

    def _text(self, tokens: list[int], options: SamplingParameters) -> str:
        skipped = self.tokenizer.special_ids if options.skip_special_tokens else ()
        return self.tokenizer.decode([token for token in tokens if token not in skipped])

    def _place(
        self, prompt: list[int], options: SamplingParameters, use: ToolUse | None
    ) -> Place | None:
        dialect = self.tokenizer.dialect
        if not dialect.thought or not (use or options.separate_reasoning):
            return None
        tail, stops = self.tokenizer.decode(prompt[-16:]), self.info.stop_token_ids
        return dialect.thought.place_after(prompt, tail, dialect.markers, stops)

    def _width(self, asked: int | None) -> int:
        served = self.info.block_size
        least = served if self._capacity.has_one_width else 1
        if asked is not None and not least <= asked <= served:
            allowed = f"{least} to {served}" if least < served else f"{served} on this server"
            raise InvalidRequest(f"diffusion_canvas_length is {asked}: it must be {allowed}")
        return asked or served

    def _seed_canvas(self, options: SamplingParameters, context: PromptContext) -> list[int | None]:
        if context.hole and context.pinned:
            return [*[None] * context.hole, *context.pinned]
        if options.template:
            limit = self._capacity.max_model_len
            return seeds.template_slots(options.template, self.tokenizer, limit, context.prompt)
        seed = self._ids(options.diffusion_seed_canvas or [], "diffusion_seed_canvas")
        return [None if token == self.info.mask_token_id else token for token in seed]

    def _ids(self, ids: object, field: str) -> list[int]:
        return prompts.checked_ids(ids, self.info.config.vocab_size, field)


def _cache_salt(caller: object, given: str | None) -> bytes:
    return hashlib.sha256(json.dumps([caller, given]).encode()).digest() if caller or given else b""


def _noise_key(seed: int, sample: int) -> int:
    digest = hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)
