"""The tensors and routes, as curl and tritonclient see them."""

import json

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from support.server import WEB
from support.wire import BAD_INPUT, SPELL, WORDS, grpc_stream, tensors

RAW = "<|user|>spell 123456<|assistant|>"
LONGER = "one hundred twenty three thousand four hundred fifty six"
EXTRAS = ["token_ids", "finish_reason", "num_input_tokens", "num_output_tokens", "stats"]


def events(response):
    return [json.loads(line[5:]) for line in response.text.split("\n") if line.startswith("data:")]


def test_generate_with_every_output(server):
    switches = {f"return_{name}": True for name in [*EXTRAS, "logprobs", "cumulative_logprob"]}
    body = server.post(messages=SPELL, **switches).json()
    assert (body["text_output"], body["finish_reason"]) == (WORDS, "stop")
    assert (body["num_input_tokens"], body["num_output_tokens"]) == (8, 6)
    assert len(body["token_ids"]) == 6 and body["token_ids"][-1] == 0
    figures = "passes cached_tokens queue_s total_s drafts_tried drafts_accepted weight_version"
    assert list(json.loads(body["stats"])) == figures.split()
    entries = json.loads(body["logprobs"])
    assert "".join(entry["token"] for entry in entries) == WORDS + "<|end|>"
    assert body["cumulative_logprob"] == pytest.approx(sum(e["logprob"] for e in entries), abs=1e-5)


def test_only_raw_text_is_echoed_and_only_without_streaming(server):
    assert server.post(text_input=RAW).json()["text_output"] == RAW + LONGER
    assert server.post(text_input=RAW, exclude_input_in_output=True).json()["text_output"] == LONGER
    chunks = events(server.post("generate_stream", text_input=RAW, stream=True))
    assert len(chunks) > 1
    assert "".join(chunk["text_output"] for chunk in chunks) == LONGER


def test_parameters_at_the_top_level_fill_in(server):
    body = {"messages": SPELL, "return_finish_reason": True, "id": "mine"}
    answer = server.post(**body, parameters={"max_tokens": 2, "temperature": 0.01}).json()
    assert (answer["text_output"], answer["finish_reason"]) == ("one thousand", "length")
    answer = server.post(**body, max_tokens=2, sampling_parameters='{"max_tokens": "3"}').json()
    assert answer["text_output"] == "one thousand two"
    assert server.post(**body, stop="one").json()["text_output"] == ""


def test_the_canvas_is_pictured_after_each_pass(server):
    parameters = json.dumps({"threshold": 1})
    body = {"messages": SPELL, "sampling_parameters": parameters, "return_canvas": True}
    chunks = events(server.post("generate_stream", stream=True, **body))
    pictures = [json.loads(chunk["canvas"]) for chunk in chunks]
    assert [picture["step"] for picture in pictures] == list(range(1, len(chunks) + 1))
    assert [sum(slot["open"] for slot in p["slots"]) for p in pictures[:5]] == [7, 6, 5, 4, 3]
    assert [picture["finished"] for picture in pictures] == [False] * (len(chunks) - 1) + [True]
    assert [chunk["text_output"] for chunk in chunks] == [""] * (len(chunks) - 1) + [WORDS]
    assert server.post(**body).json()["text_output"] == WORDS


class TestClientsOfTheVllmBackend:
    def test_its_sample_client(self, server):
        parameters = {"temperature": "0.1", "top_p": "0.95", "max_tokens": "100"}
        inputs = tensors(
            grpc,
            text_input=RAW,
            stream=False,
            sampling_parameters=json.dumps(parameters),
            exclude_input_in_output=False,
        )
        outputs = [grpc.InferRequestedOutput("text_output")]
        (result,) = grpc_stream(
            server, inputs, outputs=outputs, request_id="0", parameters=parameters
        )
        assert result.as_numpy("text_output")[0].decode() == RAW + LONGER
        assert result.get_response().id == "0"

    def test_genai_perf(self, server):
        parameters = '{"max_tokens": "20", "min_tokens": "20"}'
        inputs = tensors(
            grpc,
            text_input=RAW,
            exclude_input_in_output=True,
            stream=True,
            sampling_parameters=parameters,
        )
        names = ["text_output", *EXTRAS, "logprobs", "cumulative_logprob", "canvas"]
        outputs = list(map(grpc.InferRequestedOutput, names))
        results = grpc_stream(server, inputs, outputs=outputs, enable_empty_final_response=True)
        texts = [result.as_numpy("text_output")[0].decode() for result in results]
        assert texts[0] and "".join(texts).startswith(LONGER)
        body = {"text_input": [RAW], "max_tokens": 3, "stream": True}
        chunks = events(server.post("generate_stream", **body))
        assert "".join(chunk["text_output"] for chunk in chunks) == "one hundred twenty"

    @pytest.mark.parametrize(
        "own", [{"temperature": 0.7, "logprobs": False}, {"temperature": 1.0, "best_of": 1}]
    )
    def test_tritons_openai_front_end(self, server, own):
        parameters = {"max_tokens": 16, "n": 1, "top_p": 1.0, "ignore_eos": False, "seed": 1}
        parameters |= {"frequency_penalty": 0.0, "presence_penalty": 0.0, "stop": None} | own
        inputs = tensors(
            grpc,
            text_input=RAW,
            stream=False,
            sampling_parameters=json.dumps(parameters),
            exclude_input_in_output=True,
            return_logprobs=False,
            return_num_input_tokens=True,
            return_num_output_tokens=True,
        )
        (result,) = grpc_stream(server, inputs)
        assert result.as_numpy("text_output").tolist() == [LONGER.encode()]
        counts = [result.as_numpy(f"num_{kind}_tokens") for kind in ("input", "output")]
        assert [(count.dtype, count.tolist()) for count in counts] == [
            (np.uint32, [10]),
            (np.uint32, [10]),
        ]


@pytest.mark.parametrize("module", [http, grpc])
def test_plain_infer(server, module):
    port = server.ports["http" if module is http else "grpc"]
    with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
        inputs = tensors(module, text_input=RAW, stream=True, return_token_ids=True)
        result = client.infer("dllm_sync", inputs, parameters={"max_tokens": 9, "top_p": 0.5})
        assert result.as_numpy("text_output").tolist() == [LONGER.encode()]
        assert len(result.as_numpy("token_ids")) == 9
        inputs = tensors(module, embedding_request='{"input": ["a", "b"]}', return_token_ids=True)
        assert len(client.infer("dllm_sync", inputs).as_numpy("text_output")) == 2
        with pytest.raises(InferenceServerException, match="not valid UTF-8, at byte 1") as refusal:
            client.infer("dllm_sync", tensors(module, text_input=b"a\xff"))
        assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_the_two_models_have_the_same_tensors(server):
    with grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as client:
        streaming, plain = (client.get_model_metadata(name) for name in ("dllm", "dllm_sync"))
    assert (streaming.inputs, streaming.outputs) == (plain.inputs, plain.outputs)


@pytest.mark.parametrize(("body", "named"), BAD_INPUT, ids=[named for _, named in BAD_INPUT])
def test_bad_input_is_named(server, body, named):
    for model in ("dllm", "dllm_sync"):
        response = server.post(model=model, **body)
        assert response.status_code == 400
        assert named in response.json()["error"]
        assert len(response.text) < 600


@pytest.mark.parametrize("model", ["dllm", "dllm_sync"])
def test_a_parameter_that_is_not_utf_8_is_refused(server, model):
    body = b'{"text_input": "x", "stop": "\xff"}'
    response = WEB.post(f"{server.http}/v2/models/{model}/generate", content=body)
    assert "parameters can't be read" in response.json()["error"]


def test_an_empty_tensor_is_refused(server):
    empty = grpc.InferInput("input_ids", [0], "INT32").set_data_from_numpy(np.zeros(0, np.int32))
    with pytest.raises(InferenceServerException, match="input_ids is empty"):
        grpc_stream(server, [empty])


def test_metrics_count_what_happened_and_hold_no_prompt(server):
    names = ["prompt_tokens_total", "cached_prompt_tokens_total", "generation_tokens_total"]
    names += [
        f"{n}_seconds_count" for n in ("time_to_first_token", "e2e_request_latency", "queue_time")
    ]

    def figures():
        server.wait_until_idle()
        outcomes = [server.metric("requests_total", f'"{kind}"') for kind in ("ok", "invalid")]
        return np.array([*map(server.metric, names), *outcomes])

    before = figures()
    for max_tokens in (3, 3, 0):
        server.post(text_input="confidential" * 3, max_tokens=max_tokens, ignore_eos=True)
    assert (figures() - before).tolist() == [72, 32, 6, 2, 2, 2, 2, 1]
    assert 32 <= server.metric("kv_tokens_cached") < server.metric("kv_tokens_total")
    assert server.metric("steps_per_block_count") > 0 == server.metric("preemptions_total")
    assert "no_such_input" not in server.log
    assert "confidential" not in server.metrics() + server.log
