import asyncio
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import dllm_client
from dllm_client import AsyncClient, Client
from load.faulty_plugin import ENDLESS
from support.engine import user
from support.server import ROOT, Server, dead_proxy, eventually, free_ports, run_cli

PROMPT, WORDS = user("spell 123456"), "one hundred twenty three thousand four hundred fifty six"


def test_generate_and_stream(client):
    whole, chunks = client.generate(PROMPT), list(client.stream(PROMPT))
    assert (whole.text, whole.finish_reason, whole.num_input_tokens) == (WORDS, "stop", 10)
    assert "".join(chunk.text for chunk in chunks) == WORDS
    assert [chunk.finish_reason for chunk in chunks] == [None, "stop"]
    assert client.generate(PROMPT, stop=["three thou"]).text == "one hundred twenty "
    assert client.is_ready()


def test_samples_logprobs_and_embeddings(client):
    result = client.generate([5, 6], n=3, temperature=5, seed=1, max_tokens=9, logprobs=2)
    assert len({sample.text for sample in result.samples}) == 3
    for sample in result.samples:
        assert [entry.token_id for entry in sample.logprobs] == sample.token_ids
    vectors = client.embed(["a", [5, 6]])
    assert [math.hypot(*vector) for vector in vectors] == pytest.approx([1, 1])


def test_classify(client):
    shares = client.classify(user("parity 37"), ["even", "odd"])
    assert shares["odd"] > 0.99 and sum(shares.values()) == pytest.approx(1)
    holes = client.classify_holes(user("parity 12 7 300 45"), ["even", "odd"], "{{1}}" * 4)
    assert [max(hole, key=hole.get) for hole in holes] == ["even", "odd", "even", "odd"]


def test_errors_are_typed(client):
    with pytest.raises(dllm_client.InvalidRequest, match="top_p is 2"):
        client.generate("x", top_p=2)
    with pytest.raises(dllm_client.Unavailable) as late:
        client.generate("x", timeout_s=0.3, **ENDLESS)
    assert late.value.reason == "deadline"
    with pytest.raises(dllm_client.ServerError, match="internal error"):
        client.generate("x", algorithm="faulty", fault="exception")


def test_a_model_that_is_not_there(server):
    for url in (server.grpc, server.http):
        with Client(url, model="other") as client, pytest.raises(dllm_client.InvalidRequest):
            client.generate("x")


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_no_server(scheme):
    with Client(f"{scheme}://127.0.0.1:{free_ports(1)[0]}") as client:
        assert not client.is_ready()
        with pytest.raises(dllm_client.ConnectionFailed, match="no connection"):
            client.generate("x")


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(16) as pool:
        texts = pool.map(lambda n: client.generate(user(f"parity {n}")).text, range(200))
    assert list(texts) == ["even", "odd"] * 100


def test_leaving_a_stream_stops_only_its_work_within_two_blocks(server, client):
    server.wait_until_idle()
    before = server.metric("generation_tokens_total")
    staying = client.stream([5] * 8, **ENDLESS | {"max_tokens": 64})
    leaving = client.stream([5] * 8, **ENDLESS)
    next(staying), next(leaving)
    leaving.close()
    assert len(list(staying)) == 7
    server.wait_until_idle()
    assert server.metric("generation_tokens_total") - before <= 64 + 8 + 2 * 8


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_asyncio(server, transport):
    async def run():
        async with AsyncClient(getattr(server, transport)) as client:
            assert await client.is_ready()
            doomed = asyncio.create_task(client.generate("x", **ENDLESS))
            await asyncio.to_thread(eventually, lambda: server.metric("requests_running"))
            assert "".join([chunk.text async for chunk in client.stream(PROMPT)]) == WORDS
            doomed.cancel()
            await asyncio.to_thread(server.wait_until_idle)
            assert (await client.classify(user("parity 8"), ["even", "odd"]))["even"] > 0.99
            assert len(await client.embed("a")) == 1
            with pytest.raises(dllm_client.InvalidRequest, match="max_tokens"):
                await client.generate("x", max_tokens=0)

    asyncio.run(run())


FULL_POOL = """
class TritonPythonModel:
    def execute(self, requests):
        raise MemoryError("Failed to increase the shared memory pool size")
"""


def test_tritons_own_fault_is_not_blamed_on_the_request(tmp_path):
    shutil.copytree(ROOT / "model_repository/dllm", tmp_path / "dllm")
    (tmp_path / "dllm/1/model.py").write_text(FULL_POOL)
    with Server(repository=tmp_path) as server:
        for url in (server.grpc, server.http):
            with Client(url) as client, pytest.raises(dllm_client.ServerError, match="shared mem"):
                client.generate("x")


def test_a_plugins_refusal_is_not_blamed_on_the_server(client):
    with pytest.raises(dllm_client.InvalidRequest, match="Failed to like this prompt"):
        client.generate("x", input_processor="haughty")


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_a_server_on_this_machine_is_reached_without_the_proxy(server, transport):
    url, environment = getattr(server, transport), os.environ | dead_proxy()
    assert run_cli("generate", "--url", url, "sort b a", env=environment).stdout == "a b\n"


def test_drafts_show_in_the_stats_and_the_metrics(server, client):
    def ask(drafts):
        chat = [{"role": "user", "content": "spell 987654321"}]
        return client.generate(chat, algorithm="fixed_steps", draft_states=drafts)

    server.wait_until_idle()
    before, plain, drafted = server.metric("drafts_accepted_total"), ask(0), ask(7)
    saved = plain.stats.passes - drafted.stats.passes
    assert drafted.text == plain.text
    assert 0 < saved == drafted.stats.drafts_accepted < drafted.stats.drafts_tried
    server.wait_until_idle()
    assert server.metric("drafts_accepted_total") - before == saved
