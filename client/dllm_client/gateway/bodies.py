"""What the bodies of all requests share."""

import json
import re
import reprlib
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dllm_client.protocol import limits
from dllm_client.protocol.errors import InvalidRequest

T = TypeVar("T")
Json = dict[str, Any]
Many = Annotated[list[T], Field(fail_fast=True)]  # stops at the first bad item
Effort = Literal["none", "instant", "minimal", "low", "medium", "high", "xhigh", "max"]

GRAMMARS = ("json_schema", "regex", "choice")
UNION_MEMBER = re.compile(r"\[|^str$|^[A-Z]")  # pydantic puts a type's name into the path

# These label a request for its sender, or advise a cache that needs no advice.
LABELS = {"user", "metadata", "safety_identifier", "store", "cache_control"}
LABELS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# Where an API's body does not declare these, they pass only with a value that asks for nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "service_tier": ("auto", "default", "standard_only"),
    "echo": (False,),
    "dimensions": (),
    "top_logprobs": (0,),
    "stream_options": ({}, {"include_obfuscation": False}),
    "previous_response_id": (),
    "conversation": (),
    "background": (False,),
    "truncation": ("disabled",),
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
        for name in sorted(fields.keys() & NEUTRAL.keys() - cls.model_fields.keys()):
            if fields.pop(name) not in (None, *NEUTRAL[name]):
                raise InvalidRequest(f"{name} is not supported")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidRequest(_reason(error)) from None

    def extras(self) -> Json:
        return dict(self.model_extra or {})

    def extras_for_text(self) -> Json:
        """For an API whose answer has no place for further samples, or for log-probabilities."""
        extras = self.extras()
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
    return [m | {"role": "system"} if m.get("role") == "developer" else m for m in messages]


def with_template_options(parameters: Json, **options: object) -> Json:
    """Adds to `chat_template_kwargs`. Options that the request has set itself win."""
    if not isinstance(given := parameters.get("chat_template_kwargs", {}), dict):
        raise InvalidRequest(f"chat_template_kwargs is {reprlib.repr(given)}: it must be an object")
    return parameters | {"chat_template_kwargs": options | given}


def with_reasoning(parameters: Json, effort: str | None) -> Json:
    """Templates know only whether to think, though a few read the effort too."""
    if effort is None:
        return parameters
    thinks = effort not in ("none", "minimal", "instant")
    parameters = with_template_options(parameters, enable_thinking=thinks, reasoning_effort=effort)
    return {"separate_reasoning": True} | parameters if thinks else with_stray_reasoning(parameters)


def with_stray_reasoning(parameters: Json) -> Json:
    """Separates reasoning that was not asked for. Not under a grammar, where that invites some."""
    choice = parameters.get("tool_choice", "auto")
    is_free = choice in ("auto", "none") and parameters.keys().isdisjoint(GRAMMARS)
    return {"separate_reasoning": is_free} | parameters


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
        return f"{name} is not supported"
    return f"{name} is {reprlib.repr(fault['input'])}: {message[0].lower()}{message[1:300]}"
