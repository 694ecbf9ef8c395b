"""Starting, stopping and dying, under `dllm-triton serve` and under a plain tritonserver."""

import contextlib
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from dllm_client import Client, Unavailable
from load.faulty_plugin import ENDLESS
from load.server import shared_regions
from support.server import COMMAND, ROOT, WEB, Server, eventually, free_ports, is_alive, run_cli
from support.wire import BAD_INPUT, SPELL, WORDS

FAULTY = "--plugins=load.faulty_plugin"


@contextmanager
def leaving_nothing_behind(server):
    """The block must make the server exit."""
    processes = server.descendants()
    regions = {region for process in processes for region in shared_regions(process)}
    assert len(processes) >= 2 and regions
    yield
    server.process.wait(20)
    eventually(lambda: not any(map(is_alive, processes)))
    assert not any(Path(region).exists() for region in regions)
    for port in server.ports.values():
        socket.create_server(("127.0.0.1", port)).close()


def orphaned_regions():
    regions = set(map(str, Path("/dev/shm").glob("dllm_triton_*")))
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            regions -= shared_regions(process)
    return regions


@contextmanager
def a_short_and_an_endless_stream(server):
    """The block starts a shutdown with a grace of 3 s."""
    with Client(server.grpc) as client:
        short = client.stream([5] * 8, **ENDLESS | {"max_tokens": 80})
        endless = client.stream([5] * 8, **ENDLESS)
        next(endless), next(short)
        yield
        assert [chunk.finish_reason for chunk in short] == [None] * 8 + ["length"]
        with pytest.raises(Unavailable, match="shutting_down: not finished within shutdown_grace"):
            list(endless)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_drains_and_exits_0_but_a_hang_up_under_nohup_does_not(number):
    has_nohup = number != signal.SIGHUP
    command = "env", f"--{'ignore' if has_nohup else 'default'}-signal=HUP", COMMAND, "serve"
    with Server(FAULTY, "--shutdown-grace=3", command=command, openai=True) as server:
        assert "dllm-triton ready: the bundled model" in eventually(
            lambda: "curl" in server.log and server.log
        )
        if has_nohup:
            server.process.send_signal(signal.SIGHUP)
            time.sleep(1)
            assert server.is_ready() and "stopping" not in server.log
        for body, _ in BAD_INPUT[6:]:
            assert server.post(**body).status_code == 400
        listening = [
            c.laddr.ip for p in server.descendants() for c in p.net_connections() if not c.raddr
        ]
        assert listening and all(ip.endswith("127.0.0.1") for ip in listening)
        with leaving_nothing_behind(server), a_short_and_an_endless_stream(server):
            server.process.send_signal(number)
        assert server.process.returncode == 0 and "stopping" in server.log, server.log


def test_a_signal_drains_what_triton_took_before_serve_saw_it_ready():
    server = Server(FAULTY, "--shutdown-grace=3")
    eventually(lambda: len(server.descendants()) >= 2, 60)
    server.process.send_signal(signal.SIGSTOP)
    with server, leaving_nothing_behind(server), a_short_and_an_endless_stream(server):
        assert "dllm-triton ready" not in server.log
        server.process.send_signal(signal.SIGTERM)
        server.process.send_signal(signal.SIGCONT)
    assert server.process.returncode == 0, server.log


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ({"fault": "scheduler"}, "the scheduler has failed"),
        ({"delay": 1000}, "a pass has not ended within stall_timeout"),
        (signal.SIGKILL, "the model's process has died"),
        (signal.SIGSTOP, "no response could be sent for 5 s"),
    ],
)
def test_a_dead_engine_fails_open_requests_and_exits_non_zero(death, cause):
    with Server(FAULTY, "--stall-timeout=2") as server, Client(server.grpc) as client:
        bystander = client.stream("x", **ENDLESS)
        next(bystander)
        with leaving_nothing_behind(server), ThreadPoolExecutor() as pool:
            if is_ours := isinstance(death, dict):
                pool.submit(client.generate, "x", algorithm="faulty", **death)
            else:
                max(server.descendants(), key=lambda p: p.memory_info().rss).send_signal(death)
            with pytest.raises(Unavailable, match="engine_down" if is_ours else "connection"):
                list(bystander)
            eventually(lambda: not server.is_ready())
        assert server.process.returncode == 1
        assert cause in server.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        (["--model=./nowhere"], {}, "model folder ./nowhere does not exist"),
        (["--model=not a/hub/id"], {}, "no such folder, and no such model"),
        (["--model=someone/uncached"], {"HF_HUB_OFFLINE": "1"}, "the hub did not supply it"),
        (["--model=gpt2-like"], {}, "unsupported architecture GPT2LMHeadModel"),
        (["--worker=sglang"], {}, "needs SGLang 1.0.1"),
        (["--max-total-token=5"], {}, "nearest valid one is '--max-total-tokens'"),
        (["--batching=fifo"], {}, "batching is 'fifo'"),
        (["--allowed-host=a"], {}, "--openai-port is not set"),
    ],
)
def test_a_failed_start_ends_with_its_cause(tmp_path, arguments, environment, cause):
    (tmp_path / "gpt2-like").mkdir()
    (tmp_path / "gpt2-like/config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    regions = orphaned_regions()
    server = Server(*arguments, env=environment, cwd=tmp_path)
    assert server.process.wait(100) != 0
    assert cause in server.log.splitlines()[-1]
    assert "Traceback" not in server.log
    eventually(lambda: orphaned_regions() <= regions)


@pytest.mark.parametrize(("host", "warns"), [("127.0.0.1", False), ("0.0.0.0", True)])
def test_the_wheels_server_warns_beyond_loopback(host, warns):
    # The unknown option stops tritonserver before it listens.
    server = Server("--host", host, "--", "--no-such-option")
    assert server.process.wait(60) == 1
    assert "tritonserver exited" in server.log
    assert ("Use a current tritonserver image, or a proxy" in server.log) == warns


@pytest.mark.parametrize("moment", ["starting", "serving"])
def test_nothing_outlives_serve_when_it_is_killed(tmp_path, moment):
    def stubs():
        with contextlib.suppress(psutil.NoSuchProcess, OSError):  # the shell that starts a stub
            found = [p for p in server.descendants() if "triton_python" in p.name()]
            return [region for process in found for region in shared_regions(process)]

    server = Server(env={"TMPDIR": str(tmp_path)})
    regions = eventually(stubs, 60)
    if moment == "serving":
        eventually(server.is_ready, 120)
    assert server.is_ready() == (moment == "serving")
    processes = server.descendants()
    server.process.kill()
    server.process.wait()
    eventually(lambda: not any(map(is_alive, processes)))
    assert not any(Path(region).exists() for region in regions)
    assert not list(tmp_path.glob("dllm_triton_*"))


def test_a_machine_without_bash_is_told_so(tmp_path):
    server = Server(env={"PATH": str(tmp_path)})
    assert server.process.wait(60) == 1
    assert "needs bash" in server.log


def test_a_taken_port_is_named():
    http, metrics = free_ports(2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_cli(
            "serve", "--http-port", http, "--grpc-port", port, "--metrics-port", metrics
        )
    assert result.returncode == 1
    assert f"port {port} (--grpc-port): Address already in use" in result.stderr


def test_the_checked_in_repository_under_a_plain_tritonserver_even_once_its_engine_dies():
    environment = {"DLLM_PLUGINS": "load.faulty_plugin"}
    with Server(repository=ROOT / "model_repository", env=environment) as server:
        for model in ("dllm", "dllm_sync"):
            assert server.post(model=model, messages=SPELL).json()["text_output"] == WORDS
        with Client(server.grpc) as client:
            next(doomed := client.stream("x", **ENDLESS))
            killer = client.stream("x", **ENDLESS | {"fault": "scheduler"})
            for stream in (killer, doomed, client.stream("x")):
                with pytest.raises(Unavailable, match="engine_down"):
                    list(stream)
        assert server.infer("x").status_code == 503
        server.wait_until_idle()
        eventually(lambda: server.metric("requests_total", "engine_down") == 4)


def test_a_repository_that_release_0_1_exported_still_serves():
    with Server(repository=ROOT / "tests/stored/repository-0.1") as server:
        for model in ("dllm", "dllm_sync"):
            assert server.post(model=model, messages=SPELL).json()["text_output"] == WORDS
        eventually(lambda: server.metric("kv_tokens_total") == 1024)


def test_a_repository_that_9099dee_exported_still_serves():
    with Server("--model-repository", ROOT / "tests/stored/repository-9099dee") as server:
        for model in ("agent", "agent_sync"):
            assert server.post(model=model, messages=SPELL).json()["text_output"] == WORDS


def test_an_exported_repository_unloads_reloads_and_drains(tmp_path):
    flags = [FAULTY, "--shutdown-grace=3", "--max-total-tokens=8192"]
    assert run_cli("export", tmp_path, *flags).returncode == 0
    assert "exists" in run_cli("export", tmp_path).stderr
    explicit = ["--model-control-mode=explicit", "--load-model=*"]
    with Server(*explicit, repository=tmp_path) as server:

        def control(action):
            return WEB.post(f"{server.http}/v2/repository/models/dllm/{action}")

        for _ in range(2):
            with a_short_and_an_endless_stream(server):
                control("unload")
            eventually(lambda: len(list(filter(is_alive, server.descendants()))) == 1, 20)
            assert server.infer("x").status_code == 503
            assert control("load").is_success
            assert server.post(model="dllm_sync", messages=SPELL).json()["text_output"] == WORDS
            eventually(lambda: server.metric("kv_tokens_total") == 8192)
        with leaving_nothing_behind(server), a_short_and_an_endless_stream(server):
            server.process.terminate()


def test_a_second_instance_is_refused(tmp_path):
    shutil.copytree(ROOT / "model_repository/dllm", tmp_path / "dllm")
    config = tmp_path / "dllm/config.pbtxt"
    config.write_text(config.read_text().replace("count: 1", "count: 2"))
    server = Server(repository=tmp_path)
    assert server.process.wait(60) != 0
    assert "scale with replicas" in server.log
