"""Every field of OpenAI's and Anthropic's request types has been judged.

A request is made for each field, each member of a union and each value of an enum. It `works` if it
changes what the model is asked, it is `accepted` if it does not, or it is `refused` by name.
sdk_fields.json has the verdicts that have been reviewed. After an SDK's upgrade, run this file with
WRITE_VERDICTS=1 and read the difference: what is `accepted` must not matter to an answer.
"""

import base64
import json
import os
import re
import types
import typing
from collections import abc, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import typing_extensions
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from dllm_backend import errors
from dllm_backend.images.parts import take_images
from dllm_client import DllmError
from dllm_client.gateway.upstream import Upstream
from support import agents
from support.engine import Engine
from support.local_gateway import ROUTES, as_received, post

VERDICTS = Path(__file__).with_name("sdk_fields.json")
ROOTS = {
    "chat": ("chat", chat_params.CompletionCreateParamsNonStreaming),
    "completions": ("completions", completion_create_params.CompletionCreateParamsNonStreaming),
    "embeddings": ("embeddings", embedding_create_params.EmbeddingCreateParams),
    "responses": ("responses", response_create_params.ResponseCreateParamsNonStreaming),
    "messages": ("messages", message_create_params.MessageCreateParamsNonStreaming),
    "beta messages": ("messages", beta_params.MessageCreateParamsNonStreaming),
    "count_tokens": ("messages", message_count_tokens_params.MessageCountTokensParams),
}
FUNCTION = {"name": "base", "parameters": {}}
ASKED = [{"role": "user", "content": "hi"}]
BASES = {
    "chat": {"messages": ASKED, "tools": [{"type": "function", "function": FUNCTION}]},
    "completions": {"prompt": "hi"},
    "embeddings": {"input": "hi"},
    "responses": {"input": ASKED, "tools": [{"type": "function", **FUNCTION}]},
    "messages": {"messages": ASKED, "tools": [{"name": "base"}], "max_tokens": 9},
}
URL = "data:text/plain;base64," + base64.b64encode(b"text").decode()
# Values that make sense, where any of the type would not.
SAMPLES = {
    **dict.fromkeys(["url", "image_url", "file_data"], URL),
    **{key: {"type": "object"} for key in ("schema", "parameters", "input_schema")},
    "arguments": '{"a": 1}',
    "logit_bias": {"7": 1},
    "best_of": 1,
    "suffix": "a",
}
# What must stand beside a field, or a type's required ones, for it to make sense.
COMPANIONS = {
    "top_logprobs": {"logprobs": True},
    "output_config": {"thinking": {"type": "adaptive"}},
    "JSONSchema": {"schema": {"type": "object"}},
    "FileFile": {"file_data": URL},
    "ResponseInputFileParam": {"file_data": URL},
    "ResponseInputFileContentParam": {"file_data": URL},
    "ResponseInputImageParam": {"image_url": URL},
    "ResponseInputImageContentParam": {"image_url": URL},
    "ChatCompletionAllowedToolsParam": {"tools": BASES["chat"]["tools"]},
    "ToolChoiceAllowedParam": {"tools": BASES["responses"]["tools"]},
}
FOR_THE_REPLY = {"stream_options", "encoding_format", "echo", "store", "truncation"}


def members(hint):
    """Of a union. Any other type is its own only member."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hasattr(hint, "__value__"):
        return members(hint.__value__)
    if origin in (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired):
        return members(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [own for argument in arguments for own in members(argument)]
    is_reply = hasattr(hint, "model_fields")  # the same blocks again, as the SDK returns them
    return [] if hint is types.NoneType or is_reply else [hint]


def fields_of(kind):
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    return {k: (v, typing.get_origin(v) is typing_extensions.Required) for k, v in hints.items()}


def options(hint, path):
    """(a value, its label, its TypedDict if it has one, how to put another in that one's place)."""
    for kind in members(hint):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if typing_extensions.is_typeddict(kind):
            yield least(kind, path), kind.__name__, kind, lambda own: own
        elif origin is typing.Literal:
            yield from ((value, str(value), None, None) for value in arguments)
        elif (
            origin
            and origin is not dict
            and not issubclass(origin, (abc.Mapping, os.PathLike, typing.IO))
        ):
            for value, label, inner, place in options(arguments[0], path):
                yield [value], label, inner, lambda own, place=place: [place(own)]
        elif origin in (None, dict):
            text = "base" if path[0] == "tool_choice" else "x"
            plain = {
                str: text,
                int: 2,
                float: 0.5,
                bool: path[-1] not in ("store", "parallel_tool_calls"),
            }
            yield SAMPLES.get(path[-1], plain.get(kind, {"a": "b"})), "", None, None


def least(kind, path):
    required = {k: hint for k, (hint, is_required) in fields_of(kind).items() if is_required}
    firsts = {key: first(hint, (*path, key)) for key, hint in required.items()}
    return firsts | COMPANIONS.get(kind.__name__, {})


def first(hint, path):
    """A text document rather than a PDF, and a user's turn, so that their other fields count."""
    found = list(options(hint, path))
    return next((own for own in found if re.search("PlainText|^user$", own[1])), found[0])[0]


class Heard(Exception):
    pass


@dataclass(frozen=True)
class Listener(Upstream):
    engine: Engine = None
    asked: list = field(default_factory=list)

    def stream(self, requests):
        fields = as_received(requests[0])
        messages, images = take_images(fields.get("messages"))
        if images or "tokenize_request" in fields:
            self.asked.append([fields | {"messages": messages}, images])
        else:
            prompts = [sample.prompt for sample in self.engine.build(fields).samples]
            self.asked.append([prompts, fields["sampling_parameters"], fields.get("tools")])
        raise Heard


class Judge:
    def __init__(self, engine, route):
        self.engine, self.route, self.verdicts = engine, route, defaultdict(dict)
        self.walked = []
        self.unnamed = []  # refusals that don't say which field it is

    def effect(self, body):
        upstream = Listener(None, "dllm", "", engine=self.engine)
        try:
            with suppress(Heard):
                post(upstream, self.route, **body)
        except (DllmError, errors.InvalidRequest) as error:
            return error
        read = ROUTES[self.route][0].read(json.dumps(body).encode())
        return upstream.asked[0], read.model_dump(include=FOR_THE_REPLY)

    def walk(self, kind, own, place, path=()):
        """`own` is a least value of this type, and `place` makes a body of such a value."""
        self.walked.append(kind)
        namesakes = sum(own.__name__ == kind.__name__ for own in self.walked)
        verdicts = self.verdicts[kind.__name__ + f" {namesakes}" * (namesakes > 1)]
        before = self.effect(place(own))
        for key, (hint, is_required) in fields_of(kind).items():
            if not path and key in ("model", "stream", "betas"):
                continue  # these choose the model and the form of the reply, or are a header
            by_verdict, beside = defaultdict(dict), {} if path else COMPANIONS.get(key, {})
            base = self.effect(place(own | beside)) if beside else before

            def body(value, key=key, beside=beside):
                is_added = (
                    not path and isinstance(value, list) and key in ("messages", "input", "tools")
                )
                is_added &= isinstance(own.get(key), list)
                if is_added:  # before the question, so that an assistant's turn is no prefill
                    value = value + own[key]
                return place(own | beside | {key: value})

            for value, label, inner, put in options(hint, (*path, key)):
                after = self.effect(body(value))
                verdict = "accepted" if after == base else "works"
                if isinstance(after, Exception):
                    verdict = "refused"
                    if not names_it(str(after), key, value):
                        self.unnamed.append((*path, key, label, str(after)))
                elif path and is_required and value == own[key]:
                    verdict = "required"
                by_verdict[verdict][label] = None
                if inner and verdict != "refused" and inner not in self.walked:
                    (part,) = flat(value)
                    if not is_left_out(key, part):
                        self.walk(inner, part, lambda v, p=put, b=body: b(p(v)), (*path, key))
            verdicts[key] = "; ".join(
                " ".join([verdict, *filter(None, labels)]) for verdict, labels in by_verdict.items()
            )


def flat(value):
    return [own for item in value for own in flat(item)] if isinstance(value, list) else [value]


def is_left_out(key, part):
    """Then nothing inside it matters."""
    if key in ("tools", "definition"):  # a provider's
        return part.get("type", "function") not in ("function", "custom", "namespace")
    return key in ("mcp_servers", "fallbacks", "citations", "annotations", "logprobs")


def names_it(message, key, value):
    words = [key, *re.findall(r'"(?:type|role)": "(\w+)"', json.dumps(value))]
    return any(word in message for word in words) and "unknown parameter" not in message


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    with Engine(agents.make(tmp_path_factory.mktemp("hermes"), "hermes").folder) as engine:
        yield engine


@pytest.mark.parametrize("name", ROOTS)
def test_every_field_has_been_judged(hermes, name):
    route, kind = ROOTS[name]
    judge = Judge(hermes, route)
    judge.walk(kind, BASES[route], lambda body: body)
    stored = json.loads(VERDICTS.read_text())
    if os.environ.get("WRITE_VERDICTS"):
        VERDICTS.write_text(json.dumps(stored | {name: judge.verdicts}, indent=1) + "\n")
    assert judge.unnamed == []
    assert judge.verdicts == stored.get(name)
