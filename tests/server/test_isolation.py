"""The worst requests, through a real server with a real vocabulary's size.

These check what happens, and in which order. The benchmark `isolation` times the same requests.
"""

import asyncio
import json
import queue
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from dllm_backend import Settings
from dllm_backend.repository import write_repository
from dllm_client import AsyncClient, Client
from dllm_client.offload import free_in_parts
from dllm_client.protocol.limits import check_json_values
from load import worst
from load.bench.isolation import MAX_REFUSAL_BYTES, watching_memory
from support.server import COMMAND, WEB, Server, eventually
from support.wire import grpc_stream, tensors

CASES = {case.name: case for case in worst.TEXT + worst.GATEWAY}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = worst.write_model(tmp_path_factory.mktemp("wide"))
    with Server("--model", folder, openai=True) as server:
        assert server.post(**worst.asking()).is_success
        yield server


def send(server, case, size):
    """The response, and how much memory it added."""
    content = json.dumps(body := case.make(size)).encode()
    with watching_memory(psutil.Process(server.process.pid)) as sizes:
        url = case.url(server.http, server.openai, body)
        response = WEB.post(url, content=content, timeout=200)
    return response, max(sizes) - sizes[0]


def test_the_first_grammar_finds_the_vocabulary_read(wide):
    response, added = send(wide, CASES["a first grammar"], 10)
    assert response.is_success and added < 30e6


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.refusal])
def test_what_is_too_large_is_refused_by_name_in_little_memory(wide, name):
    response, added = send(wide, case := CASES[name], case.size)
    assert response.status_code == 400 and case.refusal in response.text
    assert added <= MAX_REFUSAL_BYTES


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.refusal])
def test_the_others_are_answered(wide, name):
    response, _ = send(wide, CASES[name], round(CASES[name].size / 10))
    assert response.is_success and '{"error":' not in response.text


def test_others_are_answered_while_a_large_schema_is_compiled(wide):
    """One stream fixes the order of arrival. A gauge may be too old to show so short a job."""
    case, events = CASES["a schema of 250,000 characters"], queue.Queue()
    large, small = tensors(grpc, **case.make(case.size)), tensors(grpc, **worst.asking())
    with grpc.InferenceServerClient(wide.grpc.removeprefix("grpc://")) as client:
        client.start_stream(lambda result, error: events.put(error or result.get_response().id))
        client.async_stream_infer("dllm", large, request_id="large")
        answered = []
        while "large" not in answered:
            client.async_stream_infer("dllm", small, request_id="small")
            answered.append(event := events.get(timeout=60))
            assert event in ("small", "large")
    assert answered.count("small") > 3


def test_others_are_answered_while_the_most_logprobs_are_written(server):
    body = worst.asking("x" * 4000, prompt_logprobs=256, max_tokens=0)
    inputs = tensors(grpc, **body, return_prompt_logprobs=True)
    server.wait_until_idle()
    before, answered = server.metric("requests_total", '"ok"'), 0
    with ThreadPoolExecutor() as pool, Client(server.grpc) as client:
        call = pool.submit(grpc_stream, server, inputs, patience_s=200)
        # The scheduler has ended it, and its response is still to be written.
        eventually(lambda: server.metric("requests_total", '"ok"') > before, 200)
        while not call.done():
            answered += bool(client.generate("x", max_tokens=1).token_ids)
    (result,) = call.result()
    assert result.as_numpy("prompt_logprobs")[0].count(b'"logprob"') == 3999 * 257
    assert answered > 10


def test_a_prompts_scores_come_in_parts_only_to_a_caller_that_asks(server):
    options = {"prompt_logprobs": 256, "max_tokens": 3, "ignore_eos": True}
    inputs = tensors(grpc, **worst.asking("x" * 300, **options), return_prompt_logprobs=True)
    (whole,) = grpc_stream(server, inputs, parameters={"prompt_logprobs_in_parts": False})
    *ahead, last = grpc_stream(server, inputs, parameters={"prompt_logprobs_in_parts": True})
    assert [len(result.get_response().outputs) for result in ahead] == [1, 1]
    expected, *parts = (json.loads(r.as_numpy("prompt_logprobs")[0]) for r in (whole, *ahead, last))
    assert [entry for part in parts for entry in part] == expected and len(expected) == 300

    async def stream():
        async with AsyncClient(server.grpc) as client:
            return [chunk async for chunk in client.stream("x" * 300, **options)]

    with Client(server.grpc) as client:
        scores = client.generate("x" * 300, **options).prompt_logprobs
    first, *others = asyncio.run(stream())
    assert first.prompt_logprobs == scores and not any(c.prompt_logprobs for c in others)


@contextmanager
def shared_memory_that_cannot_grow(server):
    """As in a container, whose /dev/shm is small. The pool is a file, and grows in the stub."""
    stubs = [p for p in server.descendants() if "triton_python_backend_stub" in p.cmdline()[0]]
    assert len(stubs) == 2
    for stub in stubs:
        stub.rlimit(resource.RLIMIT_FSIZE, (4 << 20, resource.RLIM_INFINITY))
    yield


def test_a_response_that_cannot_be_sent_ends_its_call_with_an_error():
    large = worst.asking("x" * 4000, n=128, logprobs=40, max_tokens=32, ignore_eos=True)
    large |= {"return_logprobs": True}
    with Server() as server, shared_memory_that_cannot_grow(server):
        for model in ("dllm", "dllm_sync"):
            assert "does not fit the server's /dev/shm" in server.post(model=model, **large).text
            fitting = server.post(model=model, **worst.asking("x" * 4000, n=32))
            assert [text[:4000] for text in fitting.json()["text_output"]] == ["x" * 4000] * 32
        with pytest.raises(InferenceServerException, match="does not fit"):
            grpc_stream(server, tensors(grpc, **large))
        server.wait_until_idle()


def test_a_large_answer_is_freed_an_entry_at_a_time():
    left = []

    class Entry:
        def __del__(self):
            left.append(len(entries))

    entries = [Entry() for _ in range(3)]
    free_in_parts(answer := {"choices": [{"content": entries}]}, 4)
    assert left == [2, 1, 0] and not answer


def test_brackets_inside_a_text_are_not_lists():
    check_json_values(json.dumps(['\\"[{' * 300_000]).encode(), "it")
    with pytest.raises(ValueError, match="lists and objects"):
        check_json_values(json.dumps(["\\", *[{}] * 300_000]).encode(), "it")


def test_colons_inside_a_text_are_not_keys():
    check_json_values(json.dumps(dict.fromkeys(range(131072), '":')).encode(), "it")
    with pytest.raises(ValueError, match="more than 131072 keys"):
        check_json_values(json.dumps(dict.fromkeys(range(131_073))).encode(), "it")


# Appended to model.py. Freeing an array then runs Python, which crashes at once without the GIL.
WATCHED = """
import os, threading, weakref
from dllm_backend.bridge import forwarder

def watched(response, read=forwarder._arrays_of):
    ours = {thread.native_id for thread in threading.enumerate()}
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {min(os.sched_getaffinity(0))})
        if thread not in ours:  # so that Triton's threads come last, as on a busy machine
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    for tensor in response.output_tensors():
        weakref.finalize(tensor.as_numpy(), print, "freed", flush=True)
    return read(response)

forwarder._arrays_of = watched
"""


def test_forwarded_responses_are_freed_with_the_gil(tmp_path):
    write_repository(tmp_path, Settings(max_total_tokens=1024))
    with (tmp_path / "dllm_sync/1/model.py").open("a") as file:
        file.write(WATCHED)
    with Server(command=[COMMAND, "serve", "--model-repository", tmp_path]) as server:
        for _ in range(50):
            assert server.post(model="dllm_sync", text_input="x", max_tokens=1).is_success
        eventually(lambda: server.log.count("freed") == 50, 30)
