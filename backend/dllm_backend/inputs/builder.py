"""Builds a Request from a caller's inputs. Whatever could never run is refused here."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dllm_backend.algorithms.base import traits_of
from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest, naming_the_context
from dllm_backend.grammar.compiler import GrammarCompiler
from dllm_backend.inputs.adapters import AdapterRegistry
from dllm_backend.inputs.answer_form import AnswerForm, Separation
from dllm_backend.inputs.decisions import DecisionPrompts
from dllm_backend.inputs.embeddings import embedding_request
from dllm_backend.inputs.generation import (
    Options,
    ParameterReader,
    check_logprob_entries,
    choose_drafts,
    plan_generation,
    size_sequence,
)
from dllm_backend.inputs.infill import check_length, template_slots, with_suffix
from dllm_backend.inputs.parameters import Lookup, SamplingParameters
from dllm_backend.inputs.prompts import PromptContext, PromptReader
from dllm_backend.inputs.scoring import plan_scoring
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.fingerprint import ModelIdentity
from dllm_backend.request import (
    EmbeddingRequest,
    Generation,
    GenerationRequest,
    Output,
    SampleOutput,
    Scoring,
    SequenceSpec,
)
from dllm_backend.settings import BUNDLED_MODELS, Settings
from dllm_backend.tools.choice import ToolUse, read_tools
from dllm_backend.tools.markers import Place
from dllm_backend.validation import brief, checked_ids, parse_fields, unknown_name
from dllm_client.protocol import limits
from dllm_client.protocol.requests import DECISION, DESCRIBE, IDENTIFY, LIST_ADAPTERS, is_lookup
from dllm_client.protocol.results import Stats

PROMPT_FIELDS = ("text_input", "messages", "input_ids", "embedding_request")
FIELDS = [*PROMPT_FIELDS, "tokenize_request", "tools", "image", "sampling_parameters", "stream"]
FIELDS += "return_canvas", "caller"  # the last is a digest of the request's API key


class RequestBuilder:
    """Takes `protocol.requests.Inputs`, whose types it does not trust. Safe on any thread."""

    def __init__(
        self,
        info: ModelInfo,
        capacity: Capacity,
        reader: PromptReader,
        parameters: ParameterReader,
        settings: Settings,
        identity: ModelIdentity,
        adapters: AdapterRegistry,
        decisions: DecisionPrompts | None,
    ) -> None:
        self.adapters, self.forget_images = adapters, reader.forget_images
        self.info, self.identity, self.tokenizer = info, identity, reader.tokenizer
        self._capacity, self._settings = capacity, settings
        self._reader, self._parameters, self._decisions = reader, parameters, decisions
        self._grammars = GrammarCompiler(
            self.tokenizer.to_json, info.config.vocab_size, info.stop_token_ids
        )

    def prepare(self) -> None:
        """Does what would otherwise stall every stream at the first request that needs it."""
        self.tokenizer.prepare()
        self._grammars.prepare()

    def __call__(self, inputs: Mapping[str, Any]) -> GenerationRequest | EmbeddingRequest | Output:
        """A lookup needs no pass, so it gets its answer at once."""
        return self.look_up(inputs) if is_lookup(_checked(inputs)) else self.build(inputs)

    def build(
        self, inputs: Mapping[str, Any], context: PromptContext | None = None
    ) -> GenerationRequest | EmbeddingRequest:
        """`context` is what `tokenize` gave for these inputs, if it has been called."""
        with naming_the_context(self._capacity.max_model_len):
            if self._decisions and _is_decision(inputs):
                inputs, sealed = self._decisions.rewrite(inputs)
                context = replace(self.tokenize(inputs), sealed=sealed)
            return self._build(inputs, context)

    def _build(
        self, inputs: Mapping[str, Any], context: PromptContext | None
    ) -> GenerationRequest | EmbeddingRequest:
        kind, raw = _prompt_fields(inputs)[0], self._raw_parameters(inputs)
        if kind == "embedding_request":
            return embedding_request(
                inputs[kind], raw, self.tokenizer, self.info, self._capacity, self.adapters
            )
        parsed = self._parameters.read(raw)
        options, stream = parsed.common, bool(inputs.get("stream"))
        use = read_tools(inputs.get("tools"), options.tool_choice, options.parallel_tool_calls)
        adapter = self.adapters.choose(options.lora_name)
        context = context or self._reader.read(kind, inputs, options, use)
        if adapter:
            context = replace(context, adapter=adapter)
        samples, generation = self._generation(inputs[kind], context, parsed, use)
        check_logprob_entries(generation, len(samples), stream)
        if stream and inputs.get("return_canvas"):
            samples[0] = replace(samples[0], is_watched=True)
        return GenerationRequest(
            samples,
            generation,
            stream=stream,
            encode_images=self._reader.encoding(context.images),
            scoring=self._scoring(inputs[kind], context, options),
            priority=options.priority,
            timeout_s=options.timeout_s,
        )

    def tokenize(self, inputs: Mapping[str, Any], *, must_fit: bool = True) -> PromptContext:
        options = self._parameters.read(self._raw_parameters(inputs)).common
        use = read_tools(inputs.get("tools"), options.tool_choice, options.parallel_tool_calls)
        return self._reader.read(_prompt_fields(inputs)[0], inputs, options, use, must_fit=must_fit)

    def look_up(self, inputs: Mapping[str, Any]) -> Output:
        asked = inputs.get("sampling_parameters") or {}
        if asked.get(IDENTIFY):
            offer = {"parameters": self._parameters.names, "adapters": self.adapters.fingerprints()}
            return as_output(self.identity.describe() | offer)
        if asked.get(LIST_ADAPTERS):
            return as_output({"adapters": sorted(self.adapters.named)})
        if asked.get(DESCRIBE):
            return as_output(self._offer())
        return as_output(self._token_facts(inputs))

    def _offer(self) -> dict[str, Any]:
        return {
            "algorithms": self._parameters.algorithms.describe(),
            "parameters": self._parameters.names,
            "block_size": self.info.block_size,
            "stop_token_ids": sorted(self.info.stop_token_ids),
            "chats": self.tokenizer.template.exists,
            "takes_images": self.info.images is not None,
            "is_bundled": self._settings.model in BUNDLED_MODELS,
        }

    def _raw_parameters(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.adapters.check(self.identity.check(inputs.get("sampling_parameters") or {}))

    def _token_facts(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        request, tokenizer = inputs["tokenize_request"], self.tokenizer
        given = _prompt_fields(inputs)
        options = self._parameters.read(self._raw_parameters(inputs)).common
        if not isinstance(request, dict):
            raise InvalidRequest(f"tokenize_request is {brief(request)}: it must be a JSON object")
        asked = parse_fields(Lookup, request, "tokenize_request key")
        if len(given) == 1 and given != ["embedding_request"] and not asked.model_fields_set:
            tokens = self.tokenize(inputs, must_fit=False).prompt
        elif given:
            raise InvalidRequest(f"this tokenize_request can't be combined with {given[-1]}")
        elif asked.prompt is not None:
            tokens = tokenizer.encode(asked.prompt, add_special_tokens=asked.add_special_tokens)
        else:
            tokens = checked_ids(asked.tokens or [], self.info.config.vocab_size, "tokens")
        return {
            "tokens": tokens,
            "text": self._text(tokens, options),
            "first_token": tokenizer.decode(tokens[:1]),
            "max_model_len": self._capacity.max_model_len,
            "eos_token": tokenizer.pretrained.eos_token,
            "bos_token": tokenizer.pretrained.bos_token,
            "denoises": traits_of(type(self._parameters.algorithms.default)).denoises,
            "noise_width": self.info.block_size if "noise" in self.info.family.layouts else None,
            "decisions": self._decisions and self._decisions.describe(),
        }

    def _generation(
        self, given: object, context: PromptContext, parsed: Options, use: ToolUse | None
    ) -> tuple[list[SequenceSpec], Generation]:
        options, algorithm = parsed.common, parsed.algorithm
        tokenizer, text_prompt = self.tokenizer, context.prompt
        layout = self.info.family.layouts[algorithm.canvas_kind]
        layout = replace(layout, approximate_cache=self._settings.approximate_cache)
        width = self._width(options.diffusion_canvas_length)
        if options.suffix:
            check_length([options.suffix], tokenizer, "suffix", self._capacity.max_model_len)
            context = with_suffix(context, options, tokenizer, layout, width)
        prompt, seed_canvas = context.prompt, self._seed_canvas(options, context)
        pattern, max_tokens = size_sequence(
            options, context, layout, self._capacity, width=width, seeded=len(seed_canvas)
        )
        generation = plan_generation(parsed, max_tokens, seed_canvas, context, tokenizer, self.info)
        separation = self._separation(given, options)
        place = self._place(prompt) if use or separation else None
        form = AnswerForm(tokenizer, options, use, place, separation)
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
        shared = context.spec(prompt, pattern)
        return [
            replace(shared, noise_key=_noise_key(seed, index), reader=reader, grammar=grammar)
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
        form = AnswerForm(self.tokenizer, plain, None, None)
        (reader,) = form.readers(context.prompt[:1], offset)
        width = self._width(options.diffusion_canvas_length)
        return plan_scoring(
            context, options.prompt_logprobs, reader, self.info, self._capacity, width
        )

    def _text(self, tokens: list[int], options: SamplingParameters) -> str:
        skipped = self.tokenizer.special_ids if options.skip_special_tokens else ()
        return self.tokenizer.decode([token for token in tokens if token not in skipped])

    def _separation(self, given: Any, options: SamplingParameters) -> Separation:
        """By default, only where a chat's thought would lose its markers and pass for the text."""
        if options.separate_reasoning is not None:
            return options.separate_reasoning
        dialect = self.tokenizer.dialect
        if not (dialect.thought and given and isinstance(given[0], dict)):
            return False
        is_special = dialect.markers.ids.get(dialect.thought.opening) in self.tokenizer.special_ids
        return "auto" if is_special and options.skip_special_tokens else False

    def _place(self, prompt: list[int]) -> Place | None:
        if not (dialect := self.tokenizer.dialect).thought:
            return None
        tail, stops = self.tokenizer.decode(prompt[-16:]), self.info.stop_token_ids
        return dialect.thought.place_after(prompt, tail, dialect.markers, stops)

    def _width(self, asked: int | None) -> int:
        served = self.info.block_size
        narrowest = served if self._capacity.has_one_width else 1
        if asked is not None and not narrowest <= asked <= served:
            allowed = (
                f"{narrowest} to {served}" if narrowest < served else f"{served} on this server"
            )
            raise InvalidRequest(f"diffusion_canvas_length is {asked}: it must be {allowed}")
        return asked or served

    def _seed_canvas(self, options: SamplingParameters, context: PromptContext) -> list[int | None]:
        if context.hole and context.pinned:
            return [*[None] * context.hole, *context.pinned]
        if options.template:
            limit = self._capacity.max_model_len
            return template_slots(options.template, self.tokenizer, limit, context.prompt)
        given, vocab_size = options.diffusion_seed_canvas or [], self.info.config.vocab_size
        seed = checked_ids(given, vocab_size, "diffusion_seed_canvas")
        return [None if token == self.info.mask_token_id else token for token in seed]


def as_output(facts: Mapping[str, Any]) -> Output:
    """The answer to a request that needs no pass."""
    stats = Stats(passes=0, cached_tokens=0, queue_s=0.0, total_s=0.0)
    return Output([SampleOutput(json.dumps(facts), finish_reason="stop")], 0, stats)


def _checked(inputs: object) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping):
        raise InvalidRequest(f"the request is {brief(inputs)}: it must be a mapping")
    for name in inputs.keys() - FIELDS:
        raise InvalidRequest(unknown_name("input", name, FIELDS))
    if not isinstance(raw := inputs.get("sampling_parameters") or {}, Mapping):
        raise InvalidRequest(f"sampling_parameters is {brief(raw)}: it must be a JSON object")
    return inputs


def _is_decision(inputs: Mapping[str, Any]) -> bool:
    has_prompt = any(inputs.get(name) is not None for name in PROMPT_FIELDS)
    return not has_prompt and DECISION in (inputs.get("sampling_parameters") or {})


def _prompt_fields(inputs: Mapping[str, Any]) -> list[str]:
    given = [name for name in PROMPT_FIELDS if inputs.get(name) is not None]
    if len(given) != 1 and inputs.get("tokenize_request") is None:
        raise InvalidRequest(
            f"send exactly one of {', '.join(PROMPT_FIELDS)}; got {', '.join(given) or 'none'}"
        )
    if inputs.get("tools") and given != ["messages"]:
        raise InvalidRequest("tools needs messages")
    if inputs.get("image") and given in ([], ["embedding_request"]):
        raise InvalidRequest("image needs text_input, input_ids or messages")
    return given


def _noise_key(seed: int, sample: int) -> int:
    digest = hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)
