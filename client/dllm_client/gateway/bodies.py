"""What the bodies of all requests share."""

import json
import re
import reprlib
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dllm_client.protocol import limits
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.requests import ADMIN, DESCRIBE, LIST_ADAPTERS

T = TypeVar("T")
Json = dict[str, Any]
Many = Annotated[list[T], Field(fail_fast=True)]  # stops at the first bad item
Effort = Literal["none", "instant", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

# Claude Code starts its system prompt with this line, which differs from call to call.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
UNION_MEMBER = re.compile(r"\[|^str$|^[A-Z]")  # pydantic puts a type's name into the path

# These label a request, or advise a cache, a router or a bill. None can change an answer.
LABELS = {"user", "metadata", "client_metadata", "safety_identifier", "store", "cache_control"}
LABELS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "service_tier"}


class Unsupported(NamedTuple):
    way_out: str
    neutral: tuple[object, ...] = ()  # the values that ask for nothing, and pass


WHOLE_HISTORY = "send the whole conversation"
USE_CHAT = "use chat"
# Where an API's body does not declare these, they are refused.
UNSUPPORTED = {
    "tools": Unsupported(USE_CHAT, ([],)),
    "tool_choice": Unsupported(USE_CHAT, ("none", "auto")),
    "parallel_tool_calls": Unsupported(USE_CHAT, (True, False)),
    "top_logprobs": Unsupported(USE_CHAT, (0,)),
    "functions": Unsupported("use tools", ([],)),
    "function_call": Unsupported("use tools and tool_choice", ("none", "auto")),
    "modalities": Unsupported("answers are text, so leave it out", (["text"],)),
    "audio": Unsupported("answers are text, so leave it out"),
    "echo": Unsupported("use completions", (False,)),
    "dimensions": Unsupported("leave it out, and shorten the vectors yourself"),
    "stream_options": Unsupported("leave it out", ({}, {"include_obfuscation": False})),
    "moderation": Unsupported("nothing is moderated here, so leave it out"),
    "web_search_options": Unsupported("offer a search function of your own in tools"),
    "previous_response_id": Unsupported("use responses"),
    "conversation": Unsupported(f"use previous_response_id, or {WHOLE_HISTORY}"),
    "prompt": Unsupported("no prompts are stored here, so send its text"),
    "background": Unsupported("wait for the answer, or stream it", (False,)),
    "background_options": Unsupported("wait for the answer, or stream it"),
    "truncation": Unsupported("use truncate_prompt_tokens", ("disabled",)),
    "container": Unsupported("no code runs here, so offer a tool of your own"),
    "compaction": Unsupported("ask for a summary in a message"),
    "resumption": Unsupported("send the request again", ({"type": "disabled"},)),
    "thread": Unsupported(WHOLE_HISTORY),
    # The model would answer these with no text.
    ADMIN: Unsupported("use that call's own route"),
    **dict.fromkeys((LIST_ADAPTERS, DESCRIBE), Unsupported("use /v1/models")),
}


class Part(BaseModel):
    """An object inside a body. Null means the default."""

    model_config = ConfigDict(strict=True, extra="forbid", protected_namespaces=())
    passed_over: ClassVar[set[str]] = {"cache_control", "prompt_cache_breakpoint"}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {k: v for k, v in value.items() if v is not None and k not in cls.passed_over}


class Echoed(Part):
    """A part that clients copy from an answer. Keys that their SDK has added are ignored."""

    model_config = ConfigDict(extra="ignore")


class Body(Part):
    """A field that is not declared goes on as a sampling parameter, and the model refuses by name
    those that it doesn't know.
    """

    model_config = ConfigDict(extra="allow")
    passed_over = LABELS

    model: str = ""

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            limits.check_json_values(raw, "it")
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InvalidRequest("the body must be a JSON object")
        for name in sorted(
            fields.keys() & UNSUPPORTED.keys() - {*cls.model_fields, *cls.passed_over}
        ):
            way_out, neutral = UNSUPPORTED[name]
            if fields.pop(name) not in (None, *neutral):
                raise InvalidRequest(f"{name} is not supported here; {way_out}")
        if isinstance(cache := fields.get("prompt_cache_options"), dict) and cache.get("prewarm"):
            raise InvalidRequest("prompt_cache_options.prewarm is not supported; ask for one token")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidRequest(_reason(error)) from None

    def extras(self) -> Json:
        return dict(self.model_extra or {})

    def generation_extras(self) -> Json:
        """As in these APIs, an answer that is given no limit may fill the context."""
        return {"fill_context": True} | self.extras()

    def extras_for_text(self) -> Json:
        """For an API whose answer has no place for further samples, or for log-probabilities."""
        extras = self.generation_extras()
        for name, neutral in {"n": 1, "logprobs": None, "prompt_logprobs": None}.items():
            if extras.get(name, neutral) != neutral:
                raise InvalidRequest(f"{name} is not supported here; use chat or completions")
        return extras


class TextFormat(Echoed):
    type: Literal["text", "json_object", "json_schema"]
    given_schema: Annotated[Any, Field(alias="schema")] = None

    def parameters(self, field: str) -> Json:
        if self.type == "json_schema" and self.given_schema is None:
            raise InvalidRequest(f"{field} has the type json_schema, which needs a schema")
        schema = {"type": "object"} if self.type == "json_object" else self.given_schema
        return {} if self.type == "text" else {"json_schema": schema}


def with_system_role(messages: list[Json]) -> list[Json]:
    """Also drops the line for Anthropic's bills, after which no prefix would ever be cached."""
    own = [m | {"role": "system"} if m.get("role") == "developer" else m for m in messages]
    match own:
        case [{"role": "system", "content": str(text)}, *_]:
            own[0] = own[0] | {"content": BILLING_LINE.sub("", text)}
        case [{"role": "system", "content": [{"text": str(text)} as first, *others]}, *_]:
            own[0] = own[0] | {"content": [first | {"text": BILLING_LINE.sub("", text)}, *others]}
    return own


def with_template_options(parameters: Json, **options: object) -> Json:
    """Adds to `chat_template_kwargs`. Options that the request has set itself win."""
    if not isinstance(given := parameters.get("chat_template_kwargs", {}), dict):
        raise InvalidRequest(f"chat_template_kwargs is {reprlib.repr(given)}: it must be an object")
    return parameters | {"chat_template_kwargs": options | given}


def with_reasoning(parameters: Json, effort: str | None, verbosity: str | None = None) -> Json:
    """Templates know only whether to think, though a few read the effort and the verbosity too.

    Thoughts are set apart whether or not they were asked for.
    """
    options: Json = {"verbosity": verbosity} if verbosity else {}
    if effort:
        thinks = effort not in ("none", "minimal", "instant")
        options |= {"enable_thinking": thinks, "reasoning_effort": effort}
    parameters = {"separate_reasoning": "auto"} | parameters
    return with_template_options(parameters, **options) if options else parameters


def _reason(error: ValidationError) -> str:
    # Of a union's failures, the deepest is about the member that was meant.
    fault = max(error.errors(), key=lambda own: len(own["loc"]))
    path = [part for part in fault["loc"] if isinstance(part, int) or not UNION_MEMBER.search(part)]
    name = "".join(f"[{p}]" if isinstance(p, int) else f".{p!a:.80}".replace("'", "") for p in path)
    name = name.removeprefix(".") or "the body"
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{name} is missing"
    if fault["type"] == "extra_forbidden":
        return f"{name} is not supported; leave it out"
    if fault["type"] == "union_tag_invalid":
        tag, known = (fault["ctx"][key] for key in ("tag", "expected_tags"))
        return f"{name} is of the kind {tag!a:.80}, which is not supported; send one of {known}"
    return f"{name} is {reprlib.repr(fault['input'])}: {message[0].lower()}{message[1:300]}"
