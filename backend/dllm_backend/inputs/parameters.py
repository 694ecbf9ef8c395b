"""The keys of `sampling_parameters`, with their types and ranges.

Algorithms and logits processors declare their own.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from dllm_backend.request import Sampling
from dllm_backend.validation import (
    Drafting,
    Fields,
    Integer,
    JsonObject,
    Number,
    Text,
    brief,
    from_json,
)
from dllm_client.protocol import limits

TokenIds = Annotated[list[Annotated[Integer, Field(ge=0)]], Field(fail_fast=True)]
StopStrings = Annotated[
    list[Annotated[Text, Field(max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOP_STRINGS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(lambda stops: [stop for stop in stops if stop]),  # front ends send "" for none
]
# These are apply_chat_template's own arguments. One would let a request bring its own template.
RESERVED_TEMPLATE_KEYS = frozenset(
    {"chat_template", "conversation", "max_length", "padding", "tokenize", "tokenizer_kwargs"}
    | {"truncation", "return_assistant_tokens_mask", "return_dict", "return_tensors"}
)
GREEDY_BELOW = 1e-5  # a temperature that small would only overflow the logits
GRAMMAR_FIELDS = ("json_schema", "regex", "choice", "structured_outputs")
OUR_NAMES = {"json": "json_schema", "regex": "regex", "choice": "choice"}  # by vLLM's
ENDINGS = {"min_tokens", "stop_token_ids"}
# Each of these could put something into an answer, or end it, against its grammar.
AGAINST_GRAMMARS = {*GRAMMAR_FIELDS, *ENDINGS, "stop", "ignore_eos", "template"} | {
    f"diffusion_{name}" for name in ("max_steps", "read_only", "seed_canvas", "constrained")
}
EXCLUDES = {
    **dict.fromkeys(GRAMMAR_FIELDS, AGAINST_GRAMMARS),
    "json_schema": AGAINST_GRAMMARS - {"stop"},  # agent frameworks always send it
    "suffix": {"template", "diffusion_seed_canvas", "diffusion_read_only"},
    "template": {*ENDINGS, "diffusion_seed_canvas", "diffusion_pinned"},
    "labels": {"logprob_token_ids"},
}


def _small_schema(schema: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(schema)) > limits.GRAMMAR_CHARACTERS:
        raise ValueError(f"at most {limits.GRAMMAR_CHARACTERS} characters are allowed")
    return schema


def _count_or_all(count: int) -> int:
    if count < 1 and count != -1:
        raise ValueError("it must be 1 or more, or -1 for as many as fit")
    return count


def _word_or_json(value: object) -> object:
    return from_json(value) if isinstance(value, str) and value.startswith("{") else value


class Urgency(Fields):
    """What is read of a request before it waits to be built."""

    priority: Integer = Field(0, ge=-(2**31), lt=2**31)
    timeout_s: Number | None = Field(None, gt=0)
    cache_salt: Text | None = Field(None, min_length=1, max_length=limits.SALT_CHARACTERS)


class EmbeddingParameters(Urgency):
    lora_name: Text | None = None
    truncate_prompt_tokens: Annotated[Integer, AfterValidator(_count_or_all)] | None = None


class Grammar(Fields):
    """What is left of vLLM's `structured_outputs`, once the keys that we have too are taken out."""

    grammar: Text = Field(max_length=limits.GRAMMAR_CHARACTERS)  # in Lark, or in GBNF


class Lookup(Fields):
    """A `tokenize_request`."""

    prompt: Text | None = None
    add_special_tokens: bool = True
    tokens: list[Any] | None = None

    @model_validator(mode="after")
    def _check_together(self) -> "Lookup":
        if self.prompt is not None and self.tokens is not None:
            raise ValueError("tokenize_request can't have both prompt and tokens")
        return self


class SamplingParameters(EmbeddingParameters):
    max_tokens: Integer | None = Field(None, ge=0)
    cut_max_tokens_to_fit: bool = False
    fill_context: bool = False
    min_tokens: Integer = Field(0, ge=0)
    ignore_eos: bool = False
    stop: StopStrings = []
    stop_token_ids: TokenIds = Field([], max_length=limits.LISTED_TOKENS)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    suffix: Text = ""
    tool_choice: Annotated[Any, BeforeValidator(_word_or_json)] = "auto"  # for read_tools
    parallel_tool_calls: bool = True
    separate_reasoning: bool | Literal["auto"] | None = None  # AnswerForm says what these mean

    temperature: Number = Field(0, ge=0, le=100)
    top_p: Number = Field(1, ge=0, le=1)
    top_k: Integer = Field(0, ge=-1, lt=2**31)
    min_p: Number = Field(0, ge=0, le=1)
    confidence: Literal["model", "sampled"] = "model"
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    n: Integer = Field(1, ge=1, le=limits.SAMPLES)
    best_of: Integer | None = None

    logprobs: Integer | None = Field(None, ge=0, le=limits.LISTED_TOKENS)
    prompt_logprobs: Integer | None = Field(None, ge=0, le=limits.LISTED_TOKENS)
    logprob_token_ids: TokenIds = Field([], max_length=limits.LISTED_TOKENS)
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    emit_full_blocks: bool = False

    algorithm: str | None = None
    draft_states: Drafting | None = None
    diffusion_canvas_length: Integer | None = Field(None, ge=1)
    diffusion_max_steps: Integer | None = Field(None, ge=1)
    diffusion_read_only: bool = False
    diffusion_seed_canvas: TokenIds | None = Field(None, min_length=1)
    diffusion_pinned: TokenIds = []
    diffusion_constrained: bool = False
    template: Text | None = Field(None, min_length=1)
    labels: list[Annotated[Text, Field(max_length=limits.LABEL_CHARACTERS)]] = Field(
        [], max_length=limits.LABELS
    )

    json_schema: Annotated[JsonObject, AfterValidator(_small_schema)] | None = None
    regex: Text | None = Field(None, max_length=limits.GRAMMAR_CHARACTERS)
    choice: list[Annotated[Text, Field(max_length=limits.CHOICE_CHARACTERS)]] | None = Field(
        None, min_length=1, max_length=limits.CHOICES
    )
    structured_outputs: Grammar | None = None
    input_processor: str | None = None

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.temperature if self.temperature >= GREEDY_BELOW and self.top_p else 0.0,
            max(self.top_p or 1, 1e-30),  # stays above 0 in float32
            max(0, self.top_k),
            self.min_p,
            self.confidence == "sampled",
        )

    @property
    def given(self) -> set[str]:
        """The names that were set to a value that asks for something."""
        return {name for name in self.model_fields_set if getattr(self, name) not in (0, [])}

    @property
    def grammar_field(self) -> str | None:
        return next((name for name in GRAMMAR_FIELDS if getattr(self, name) is not None), None)

    @model_validator(mode="before")
    @classmethod
    def _with_our_names(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "structured_outputs" not in values:
            return values
        values = dict(values)
        if not isinstance(given := from_json(values.pop("structured_outputs")), dict):
            raise ValueError("structured_outputs must be an object")
        asked = [(key, value) for key, value in given.items() if value not in (None, False)]
        if len(asked) + len(values.keys() & GRAMMAR_FIELDS) > 1 or not asked:
            named = ", ".join(brief(key) for key, _ in asked[:4]) or "nothing"
            raise ValueError(
                f"structured_outputs has {named}: send exactly one of json, json_object, regex, "
                "choice and grammar, and no other grammar beside it"
            )
        match asked[0]:
            case "json_object", True:
                return values | {"json_schema": {"type": "object"}}
            case "grammar", grammar:
                return values | {"structured_outputs": {"grammar": grammar}}
            case key, value if key in OUR_NAMES:
                return values | {OUR_NAMES[key]: value}
        raise ValueError(f"structured_outputs {brief(asked[0][0])} is not supported; use grammar")

    @field_validator("logprobs", mode="before")
    @classmethod
    def _from_switch(cls, value: object) -> object:
        """Triton's OpenAI front end passes on the chat API's boolean."""
        return (0 if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_together(self) -> "SamplingParameters":
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise ValueError(
                "parameter max_tokens is 0: it must be 1 or more, or go with prompt_logprobs"
            )
        for name in ("suffix", "truncate_prompt_tokens"):
            if getattr(self, name) and self.prompt_logprobs is not None:
                raise ValueError(f"{name} can't be combined with prompt_logprobs")
        if self.best_of not in (None, 1, self.n):
            raise ValueError(f"best_of is {self.best_of}: only 1 or n is supported")
        if reserved := RESERVED_TEMPLATE_KEYS & self.chat_template_kwargs.keys():
            raise ValueError(f"chat_template_kwargs can't set {min(reserved)}")
        if self.continue_final_message and self.chat_template_kwargs.get("add_generation_prompt"):
            raise ValueError("continue_final_message can't be combined with add_generation_prompt")
        given = self.given - (set() if self.suffix else {"suffix"})
        for name in given & EXCLUDES.keys():
            for other in sorted(given & EXCLUDES[name] - {name}):
                raise ValueError(f"{name} can't be combined with {other}")
        if self.diffusion_constrained and not (self.logprob_token_ids or self.labels):
            raise ValueError("diffusion_constrained needs logprob_token_ids or labels")
        if self.diffusion_pinned and not self.diffusion_seed_canvas:
            raise ValueError("diffusion_pinned needs diffusion_seed_canvas")
        slots = len(self.diffusion_seed_canvas or ())
        if self.diffusion_pinned and max(self.diffusion_pinned) >= slots:
            raise ValueError(
                f"diffusion_pinned holds {max(self.diffusion_pinned)}: "
                f"the seed's slots are 0 to {slots - 1}"
            )
        return self
