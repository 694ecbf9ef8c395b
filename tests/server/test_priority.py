"""A wide request keeps out neither urgent requests nor its equals, and stays right."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dllm_client import AsyncClient, Client, InvalidRequest
from load.faulty_plugin import ENDLESS
from support import agents, pictures
from support.engine import user
from support.server import WEB, Server, eventually, run_cli

SAMPLES = {"n": 128, "temperature": 2, "seed": 1, "max_tokens": 64, "ignore_eos": True}
SAMPLES |= {"algorithm": "faulty", "threshold": 0}
TEXTS = [f"{number} " * 12 for number in range(2048)]


@pytest.fixture(scope="module")
def small():
    limits = ["--max-running-requests=64", "--max-waiting-requests=100"]
    with Server("--plugins=load.faulty_plugin", *limits) as server:
        yield server


def beside(server, start, priority):
    """Asks for something short during a wide request. Returns the wide answer."""

    async def run():
        async with AsyncClient(server.grpc) as client:
            wide = asyncio.create_task(start(client))
            await asyncio.to_thread(eventually, lambda: server.metric("requests_running"))
            short = await client.generate(user("sort b a"), priority=priority)
            assert short.text == "a b" and not wide.done()
            return await wide

    server.wait_until_idle()
    return asyncio.run(run())


def alone(server, start):
    async def run():
        async with AsyncClient(server.grpc) as client:
            return await start(client)

    return asyncio.run(run())


@pytest.mark.parametrize("priority", [0, 5], ids=["urgent", "equal"])
def test_samples_make_way(small, priority):
    def start(client, delay=0.3):
        return client.generate("x", priority=5, delay=delay, **SAMPLES)

    before = small.metric("preemptions_total")
    answer = beside(small, start, priority)
    assert small.metric("preemptions_total") > before
    assert answer.samples == alone(small, lambda client: start(client, 0)).samples


@pytest.mark.parametrize("priority", [0, 5], ids=["urgent", "equal"])
def test_embeddings_make_way(small, priority):
    def start(client):
        return client.embed([f"{priority}{text}" for text in TEXTS], priority=5)

    vectors = beside(small, start, priority)
    for number in (0, 1000, 2047):
        (expected,) = alone(small, lambda c, n=number: c.embed(f"{priority}{TEXTS[n]}"))
        assert vectors[number] == pytest.approx(expected, abs=1e-4)


def test_a_batch_of_2000_prompts_outlasts_a_full_queue(small, tmp_path):
    source, target = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("".join(f"parity {number % 10}\n" for number in range(2000)))
    flags = ["--input", source, "--output", target, "--concurrency=400"]
    with ThreadPoolExecutor(1) as thread, Client(small.grpc) as client:
        # Passes are slow until the queue has overflowed, however slowly the batch is sent.
        with closing(client.stream("x", **ENDLESS | {"delay": 1})) as brake:
            next(brake)
            batch = thread.submit(run_cli, "generate", "--url", small.grpc, *flags)
            eventually(lambda: small.metric("requests_total", "queue_full"), 60)
        assert batch.result().returncode == 0
    lines = target.read_text().splitlines()
    assert ['"text": "odd"' in line for line in lines] == [False, True] * 1000


def test_one_call_to_the_gateway_leaves_room_for_others(server):
    prompts = [f"<|user|>parity {number}<|assistant|>" for number in range(128)]
    body = {"prompt": prompts, "algorithm": "faulty", "delay": 0.5}
    server.wait_until_idle()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(WEB.post, f"{server.openai}/completions", json=body)
        running = []
        while not call.done():
            running.append(server.metric("requests_running"))
            time.sleep(0.02)
    assert 1 < max(running) <= 64
    assert [choice["text"] for choice in call.result().json()["choices"]] == ["even", "odd"] * 64


def test_a_request_that_is_slow_to_build_waits_for_no_slower_kind_and_by_priority(tmp_path):
    async def run():
        ended = []

        async def call(name, prompt="x", **options):
            with contextlib.suppress(InvalidRequest):
                await client.generate(prompt, max_tokens=1, **options)
            ended.append(name)

        async with AsyncClient(server.grpc) as client, asyncio.TaskGroup() as calls:
            for _ in range(8):
                calls.create_task(call("slow", input_processor="slow", images=[b"a picture"]))
            await asyncio.to_thread(eventually, lambda: server.metric("requests_waiting") == 8)
            calls.create_task(call("urgent", images=[b"a picture"], priority=-1))
            calls.create_task(call("tools", user("add 1 and 2"), tools=agents.ARITHMETIC))
        return ended

    with Server(
        "--model", pictures.gemma(tmp_path).folder, "--plugins=load.faulty_plugin"
    ) as server:
        ended = asyncio.run(run())
    assert ended[0] == "tools" and ended.index("urgent") <= 5
