"""Reloads, a low limit on files, silent callers, and a server that comes back."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dllm_client import Client, ConnectionFailed
from dllm_client.gateway import connections
from dllm_client.gateway.open_files import raise_file_limit
from support.engine import user
from support.server import COMMAND, WEB, Server, eventually, free_ports, run_cli
from support.wire import SPELL, WORDS

CALLS = 1100


@pytest.mark.parametrize("mode", ["explicit", "poll"])
def test_reloads_under_load_fail_no_request_and_keep_the_metrics(tmp_path, mode):
    def loads():
        return re.findall(r'^dllm_requests_running{load="(\d+)"', server.metrics(), re.M)

    def keep_calling(way):
        with Client(server.grpc) as client:
            while not done:
                if way == "sync":
                    assert (
                        server.post(model="dllm_sync", messages=SPELL).json()["text_output"]
                        == WORDS
                    )
                else:
                    assert client.generate(user("spell 1207"), **way).text == WORDS
                assert loads()
                time.sleep(0.05)

    run_cli("export", tmp_path, "--plugins=load.faulty_plugin", "--max-total-tokens=4096")
    own = {"explicit": "--load-model=*", "poll": "--repository-poll-secs=1"}[mode]
    flags, done = ["--model-repository", tmp_path, "--", f"--model-control-mode={mode}", own], False
    with Server(*flags) as server, ThreadPoolExecutor() as threads:
        ways = ["sync", {}, {"algorithm": "faulty", "delay": 0.3}]
        callers = [threads.submit(keep_calling, way) for way in ways]
        try:
            for _ in range(3):
                (old,) = loads()
                (tmp_path / "dllm/1/model.json").touch()
                if mode == "explicit":
                    url = f"{server.http}/v2/repository/models/dllm/load"
                    assert WEB.post(url).is_success
                eventually(lambda old=old: old not in loads(), 120)
                eventually(lambda: server.metric("requests_total", '"ok"') > 2, 30)
        finally:
            done = True
        for caller in callers:
            caller.result()
        assert server.log.count("serving the bundled model") == 4
        assert server.stop() == 0


@pytest.fixture(scope="module")
def short_of_files():
    raise_file_limit()
    command = ["bash", "-c", 'ulimit -n 1024; exec "$@"', "bash", COMMAND, "serve"]
    with Server("--plugins=load.faulty_plugin", command=command, openai=True) as server:
        yield server


async def post(port, path, body):
    """It leaves the connection open, as a client's pool would."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(f"{head}{body}".encode())
    headers = await reader.readuntil(b"\r\n\r\n")
    return await reader.readexactly(
        int(re.search(rb"(?i)content-length: (\d+)", headers)[1])
    ), writer


def test_1100_calls_at_once_under_1024_files(short_of_files):
    async def run():
        body = json.dumps({"messages": user("spell 1207"), "algorithm": "faulty", "delay": 0.2})
        port = short_of_files.ports["openai"]
        calls = (post(port, "/v1/chat/completions", body) for _ in range(CALLS))
        answers = await asyncio.wait_for(asyncio.gather(*calls), 200)
        for _, writer in answers:
            writer.close()
        return [json.loads(body)["choices"][0]["message"]["content"] for body, _ in answers]

    assert asyncio.run(run()) == [WORDS] * CALLS
    assert "Too many open files" not in short_of_files.log


def test_1100_silent_connections_time_out(short_of_files):
    address = "127.0.0.1", short_of_files.ports["openai"]
    silent = [socket.create_connection(address, timeout=60) for _ in range(CALLS)]
    try:
        silent[1].sendall(b"POST /v1/completions HTTP/1.1\r\nHo")
        url, body = f"{short_of_files.openai}/chat/completions", {"messages": user("spell 1207")}
        assert WORDS in WEB.post(url, json=body, timeout=6 * connections.SILENT_S).text
        assert silent[0].recv(1) == silent[1].recv(1) == b""
    finally:
        for own in silent:
            own.close()


def test_a_client_finds_a_server_that_returns_within_2_s():
    """gRPC's own pauses grow by 1.6 each time, so a few failures show whether they are capped."""
    with (
        socket.create_server(("127.0.0.1", *free_ports(1))) as listener,
        ThreadPoolExecutor() as pool,
    ):

        def keep_calling():
            with Client(f"127.0.0.1:{listener.getsockname()[1]}") as client:
                while time.monotonic() < end:
                    with pytest.raises(ConnectionFailed):
                        client.generate("x")
                    time.sleep(0.1)

        end, attempts = time.monotonic() + 12, []
        calling = pool.submit(keep_calling)
        listener.settimeout(2)
        while time.monotonic() < end - 2:
            listener.accept()[0].close()
            attempts.append(time.monotonic())
        calling.result()
    assert len(attempts) > 5


def test_ctrl_c_during_the_imports_shows_no_traceback():
    with subprocess.Popen(
        [COMMAND, "serve", "--model=/no/such/folder"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as serve:
        eventually(lambda: "pydantic" in Path(f"/proc/{serve.pid}/maps").read_text(), every=0.001)
        serve.send_signal(signal.SIGINT)
        assert (serve.stderr.read(), serve.wait()) == (b"", 130)
