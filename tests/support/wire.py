"""Requests as tritonclient and curl send them."""

import json
import queue

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype

from support.engine import user

SPELL, WORDS = json.dumps(user("spell 1207")), "one thousand two hundred seven"


def tensors(module, **values):
    inputs = []
    for name, value in values.items():
        array = np.array([value], object if isinstance(value, str | bytes) else None)
        kind = np_to_triton_dtype(array.dtype)
        inputs.append(module.InferInput(name, [1], kind).set_data_from_numpy(array))
    return inputs


def grpc_stream(server, inputs, patience_s=30, **options):
    events, results = queue.Queue(), []
    with grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as client:
        client.start_stream(lambda result, error: events.put(error or result))
        client.async_stream_infer("dllm", inputs, **options)
        while True:
            results.append(result := events.get(timeout=patience_s))
            if isinstance(result, Exception):
                raise result
            if result.get_response().parameters["triton_final_response"].bool_param:
                return results


def with_parameters(**parameters):
    return {"text_input": "x", "sampling_parameters": json.dumps(parameters)}


BAD_INPUT = [
    ({"stream": False}, "exactly one of"),
    ({"text_input": "x", "messages": SPELL}, "got text_input, messages"),
    ({"text_input": ""}, "text_input is empty"),
    ({"text_input": "x" * 5000}, "the prompt has 5000 tokens"),
    ({"text_input": "x" * 10_000_000}, "text_input has 10000000 bytes"),
    ({"text_input": "x" * 60_000_000}, "text_input has 60000000 bytes"),
    ({"input_ids": [5, 999]}, "input_ids holds 999"),
    ({"input_ids": [-1]}, "input_ids holds -1"),
    ({"messages": "[{"}, "messages is not valid JSON"),
    ({"messages": "[" * 100_000}, "nested more than 64"),
    ({"messages": json.dumps(user("\ud800"))}, "surrogate"),
    ({"messages": json.dumps(user("x") * 4097)}, "1 to 4096 messages"),
    (
        {"messages": '[{"role": "pirate", "content": ""}]'},
        "roles are system, user, assistant and tool",
    ),
    ({"messages": json.dumps(user([{"type": "image_url"}]))}, "must be a data: URL"),
    ({"embedding_request": json.dumps({"input": ["a"] * 2049})}, "at most 2048"),
    ({"embedding_request": '{"input": []}'}, "has 0 tokens"),
    ({"text_input": "x", "sampling_parameters": "[]"}, "must be a JSON object"),
    ({"text_input": "x", "sampling_parameters": '{"temperature": NaN}'}, "temperature is nan"),
    ({"text_input": "x", "max_token": 1}, "nearest valid one is 'max_tokens'"),
    (with_parameters(use_beam_search=1), "unknown parameter 'use_beam_search'"),
    (with_parameters(n=128, logprobs=256), "logprobs times n times max_tokens"),
    (with_parameters(n=129), "n is 129"),
    (with_parameters(stop=["a"] * 65), "at most 64"),
    (with_parameters(presence_penalty=3), "presence_penalty"),
    (with_parameters(diffusion_canvas_length=9), "1 to 8"),
    (with_parameters(json_schema={"title": "x" * 300_000}), "at most 262144"),
    (with_parameters(regex="("), "regex can't be used"),
    (with_parameters(labels=["two words"]), "single token"),
]
