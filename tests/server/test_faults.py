"""No request can harm another, and none is lost."""

import asyncio
import json
import os
import queue
import socket
import time
from collections import Counter
from contextlib import closing
from unittest import mock

import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from dllm_backend import errors as backend_errors
from dllm_backend.wire import credentials
from dllm_backend.wire.inputs import CALLERS_PARAMETERS, FORWARDERS_SECRET
from dllm_client import AsyncClient, Cancelled, Client, ServerError, Unavailable
from load.faulty_plugin import ENDLESS
from support.engine import user
from support.server import WEB, Server, eventually
from support.wire import grpc_stream, tensors, with_parameters

BRIEF = ENDLESS | {"delay": 0.02, "max_tokens": 160}


@pytest.fixture(autouse=True)
def leaves_the_server_idle_and_well(server):
    yield
    server.wait_until_idle()
    with Client(server.grpc) as client:
        assert client.generate(user("sort b a")).text == "a b"


def raw_post(server, route, **body):
    """A connection that has sent a request, and that nobody reads unless the test does."""
    content = json.dumps(body)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.ports["http"]))
    head = f"POST /v2/models/dllm/{route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}"
    connection.sendall(f"{head}\r\n\r\n{content}".encode())
    return connection


@pytest.mark.parametrize("fault", ["exception", "memory", "nan"])
def test_a_fault_in_a_step_fails_only_its_request(server, fault):
    with Client(server.grpc) as client:
        alone = client.generate([5] * 8, **BRIEF | {"delay": 0})
        streams = [client.stream([5] * 8, **BRIEF) for _ in range(3)]
        firsts = [next(stream).token_ids for stream in streams]
        with pytest.raises(ServerError) as failure:
            client.generate("x", algorithm="faulty", fault=fault)
        for first, stream in zip(firsts, streams, strict=True):
            assert first + [t for chunk in stream for t in chunk.token_ids] == alone.token_ids
    assert "secret" not in str(failure.value)


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_100_streams_left_mid_block_leak_nothing(server, transport):
    async def leave(client):
        stream = client.stream("x", canvas=True, **ENDLESS | {"delay": 0.01, "threshold": 1})
        await anext(stream)
        await stream.aclose()

    async def run():
        async with AsyncClient(getattr(server, transport)) as client:
            await asyncio.gather(*(leave(client) for _ in range(100)))

    before = server.metric("requests_total", "cancelled")
    asyncio.run(run())
    eventually(lambda: server.metric("requests_total", "cancelled") == before + 100)


def test_tritons_own_cancel_aborts_a_stream(server):
    before, events = server.metric("requests_total", "cancelled"), queue.Queue()
    # Its responses are a second apart, because Triton 2.51 can hang if a cancel meets one.
    inputs = tensors(
        grpc, text_input="x", stream=True, sampling_parameters=json.dumps(ENDLESS | {"delay": 1})
    )
    with grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as client:
        client.start_stream(lambda result, error: events.put(error))
        client.async_stream_infer("dllm", inputs)
        assert events.get(timeout=30) is None
        time.sleep(0.2)
        client.stop_stream(cancel_requests=True)
    eventually(lambda: server.metric("requests_total", "cancelled") == before + 1)


@pytest.mark.parametrize("model", ["dllm", "dllm_sync"])
def test_an_abort_ends_only_the_request_with_its_key(server, model):
    inputs, events = tensors(grpc, **with_parameters(**ENDLESS)), queue.Queue()
    with grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as client:
        client.start_stream(lambda result, error: events.put(str(error)))
        for key in ("a" * 16, "b" * 16):
            client.async_stream_infer(model, inputs, parameters={"call_key": key})
        eventually(lambda: server.metric("requests_running") == 2)
        for key, left in (("a" * 16, 1), ("c" * 16, 1), ("b" * 16, 0)):
            client.async_stream_infer(model, [], parameters={"abort_call_key": key})
            time.sleep(0.3)
            eventually(lambda left=left: server.metric("requests_running") == left)
        answers = Counter(events.get(timeout=30) for _ in range(5))
    assert answers == {"None": 3, str(backend_errors.Cancelled()): 2}


@pytest.fixture
def verbose_server():
    with Server("--plugins=load.faulty_plugin", "--", "--log-verbose=1") as server:
        yield server


def test_our_clients_leave_without_cancelling_a_grpc_stream(verbose_server, monkeypatch):
    server = verbose_server

    async def leave(url):
        async with AsyncClient(url) as client:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.generate("x", **ENDLESS), 0.3)
            still_open = client.stream("x", **ENDLESS)
            await anext(still_open)
        with pytest.raises(Cancelled):
            [chunk async for chunk in still_open]

    monkeypatch.setattr("dllm_client.transports.grpc.ABORT_PATIENCE_S", 60)
    before = server.metric("requests_total", "cancelled")
    start = len(server.log)
    asyncio.run(leave(server.grpc))
    with Client(server.grpc) as client, closing(client.stream("x", **ENDLESS)) as stream:
        next(stream)
    eventually(lambda: server.metric("requests_total", "cancelled") == before + 3)
    eventually(lambda: "Done for ModelStreamInferHandler" in server.log[start:])
    assert "Cancellation notification" not in server.log[start:]


def test_cancellation_racing_completion(server):
    def ended():
        return sum(server.metric("requests_total", f'"{kind}"') for kind in ("ok", "cancelled"))

    async def run():
        async with AsyncClient(server.grpc) as client:
            started = time.monotonic()
            for _ in range(5):
                await client.generate(user("sort b a"))
            typical, outcomes = (time.monotonic() - started) / 5, Counter()
            for step in range(400):
                try:
                    call = client.generate(user("sort b a"))
                    outcomes[(await asyncio.wait_for(call, typical * step / 150)).text] += 1
                except TimeoutError:
                    outcomes["left"] += 1
            return outcomes

    before, outcomes = ended(), asyncio.run(run())
    assert outcomes.keys() == {"a b", "left"}
    server.wait_until_idle()
    assert outcomes["a b"] <= ended() - before - 5 <= 400


def test_a_deadline_bounds_a_dropped_call_that_triton_does_not_notice(server):
    late, tokens = (
        server.metric("requests_total", "deadline"),
        server.metric("generation_tokens_total"),
    )
    raw_post(server, "generate", text_input="x", timeout_s=1, **ENDLESS).close()
    eventually(lambda: server.metric("requests_total", "deadline") == late + 1)
    assert server.metric("generation_tokens_total") > tokens


@pytest.mark.parametrize("model", ["dllm", "dllm_sync"])
@pytest.mark.parametrize("name", ["call_key", "abort_call_key"])
@pytest.mark.parametrize("key", ["", True, 1, "a" * 15])
def test_a_call_key_that_could_be_guessed_is_refused(server, model, name, key):
    response = server.post(model=model, text_input="x", **{name: key})
    assert response.json()["error"].startswith(f"{name} must be a string that nobody can guess")


@pytest.mark.parametrize("model", ["dllm", "dllm_sync"])
def test_only_the_secret_lets_a_caller_pass_for_dllm_sync(server, model):
    (triton,) = [own for own in server.descendants() if own.name() == "tritonserver"]
    given = triton.environ()[credentials.SECRET_VARIABLE]

    def post(secret):
        inner = {CALLERS_PARAMETERS: '{"max_tokens": 1}', FORWARDERS_SECRET: secret}
        return server.post("generate_stream", model, text_input="x", **inner).text

    with mock.patch.object(os, "getppid", return_value=triton.pid):
        from_the_process_alone = credentials.siblings_secret()
        with mock.patch.dict(os.environ, {credentials.SECRET_VARIABLE: given}):
            secret = credentials.siblings_secret()
    for guess in (triton.pid, "", given, from_the_process_alone):
        assert "unknown parameter 'forwarded_" in post(guess)
    assert ("text_output" in post(secret)) == (model == "dllm")


def test_tritons_own_timeout_counts(server):
    inputs = tensors(grpc, text_input="x", sampling_parameters=json.dumps(ENDLESS))
    with pytest.raises(InferenceServerException, match=r"deadline: not finished within 0\.3 s"):
        grpc_stream(server, inputs, timeout=300_000)


def test_a_client_that_stops_reading_holds_up_nobody(server):
    options = {"max_tokens": 1000, "ignore_eos": True, "logprobs": 100, "threshold": 0}
    before = server.metric("requests_total", '"ok"')
    with raw_post(
        server, "generate_stream", text_input="x", stream=True, return_logprobs=True, **options
    ):
        eventually(lambda: server.metric("requests_total", '"ok"') == before + 1, 30)
        assert server.post(text_input="x", max_tokens=1).is_success


def test_a_plugin_that_exits_fails_only_its_request(server):
    with Client(server.grpc) as client, pytest.raises(ServerError, match="building the request"):
        client.generate("x", input_processor="broken")


def test_a_request_that_is_still_being_built_counts_and_can_end(server):
    async def run():
        options = {"input_processor": "slow", "regex": "a"}
        async with AsyncClient(server.grpc) as client:
            calls = [asyncio.create_task(client.generate("x", **options)) for _ in range(12)]
            await asyncio.to_thread(eventually, lambda: server.metric("requests_waiting") == 12)
            with pytest.raises(Unavailable, match="deadline"):
                await client.generate("x", timeout_s=0.1, **options)
            assert sum(call.done() for call in calls) <= 4  # it did not wait for its turn
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

    asyncio.run(run())


class TestSyncModel:
    @pytest.fixture
    def triton(self, server):
        with grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as client:
            yield client

    def call(self, triton, done, **options):
        inputs = tensors(grpc, text_input="x", sampling_parameters=json.dumps(ENDLESS))
        return triton.async_infer(
            "dllm_sync", inputs, lambda result, error: done.append(error), **options
        )

    def test_calls_run_side_by_side_and_a_cancel_aborts_the_inner_request(self, server, triton):
        done = []
        calls = [self.call(triton, done) for _ in range(60)]
        eventually(lambda: server.metric("requests_running") == 60)
        calls[0].cancel()
        eventually(lambda: server.metric("requests_running") == 59)
        for call in calls[1:]:
            call.cancel()
        eventually(lambda: len(done) == 60)

    def test_deadlines(self, server, triton):
        done = []
        self.call(triton, done, timeout=300_000)
        self.call(triton, done, client_timeout=1)
        eventually(lambda: len(done) == 2)
        assert [error.status() for error in done] == [
            "StatusCode.UNAVAILABLE",
            "StatusCode.DEADLINE_EXCEEDED",
        ]
        assert done[0].message().startswith("deadline:")


def test_overload_is_refused_at_once_and_deadlines_fire_in_the_queue():
    async def run(small):
        async with AsyncClient(small.grpc) as client:
            held = [asyncio.create_task(client.generate("x", **ENDLESS)) for _ in range(2)]
            await asyncio.to_thread(eventually, lambda: small.metric("requests_running") == 2)
            calls = [client.generate("x", timeout_s=2) for _ in range(13)]
            burst, errors = asyncio.as_completed(calls), []
            for call in burst:
                with pytest.raises(Unavailable) as refusal:
                    await call
                errors.append(refusal.value.reason)
                if len(errors) == 10:
                    gateway = WEB.post(f"{small.openai}/completions", json={"prompt": "x"})
                    plain = small.infer("x")
                    lookup = f"{small.openai.removesuffix('/v1')}/tokenize"  # it needs no pass
                    assert WEB.post(lookup, json={"prompt": "spell"}).json()["count"] == 1
            assert not any(task.done() for task in held)
            return errors, gateway, plain

    limits = ["--max-running-requests=2", "--max-waiting-requests=3"]
    with Server("--plugins=load.faulty_plugin", *limits, openai=True) as small:
        errors, gateway, plain = asyncio.run(run(small))
    assert errors == ["queue_full"] * 10 + ["deadline"] * 3
    assert (gateway.status_code, gateway.headers["retry-after"]) == (429, "1")
    assert plain.status_code == 503 and plain.json()["error"].startswith("queue_full:")
