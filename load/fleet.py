"""The balancers of deploy/ and a Ray cluster, on loopback, and conversations to send them."""

import contextlib
import logging
import os
import random
import shutil
import string
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import httpx

from load.environment import ROOT
from load.server import free_ports, running

Ports = Mapping[str, int]  # of a replica: http, grpc and openai
RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # with which it takes loopback for its address
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


@contextlib.contextmanager
def haproxy(*replicas: Ports) -> Iterator[tuple[list[str], int]]:
    """Yields the proxy's HTTP and gRPC addresses, and its port for the gateways."""
    program, (http, grpc, openai) = shutil.which("haproxy") or "/usr/sbin/haproxy", free_ports(3)
    environment = {"HTTP_BIND": f"127.0.0.1:{http}", "GRPC_BIND": f"127.0.0.1:{grpc}"}
    environment["OPENAI_BIND"] = f"127.0.0.1:{openai}"
    for number, ports in enumerate(replicas, 1):
        environment[f"HOST_{number}"] = "127.0.0.1"
        environment |= {
            f"{e.upper()}_PORT_{number}": str(ports[e]) for e in ("http", "grpc", "openai")
        }
    command = [program, "-db", "-f", ROOT / "deploy/haproxy.cfg"]
    with (
        mock.patch.dict(os.environ, environment),
        running(command, f"http://127.0.0.1:{openai}/health"),
    ):
        yield [f"http://127.0.0.1:{http}", f"grpc://127.0.0.1:{grpc}"], openai


@contextlib.contextmanager
def router(*replicas: Ports) -> Iterator[int]:
    """Yields its port."""
    port, metrics = free_ports(2)
    environment = {"ROUTER_PORT": str(port), "ROUTER_METRICS_PORT": str(metrics)}
    environment |= {"PYTHON": sys.executable, "PYTHONPATH": str(Path(sys.prefix, "router"))}
    command = [
        ROOT / "deploy/router.sh",
        *(f"http://127.0.0.1:{own['openai']}" for own in replicas),
    ]
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, environment):
            stack.enter_context(running(command, f"http://127.0.0.1:{port}/readiness"))
        yield port


def cached_share(port: int, seed: int, conversations: int = 32, turns: int = 8) -> float:
    """Of the tokens of each conversation's earlier turns. All conversations run at once."""

    def converse(number: int) -> tuple[int, int]:
        rng = random.Random(f"{seed} {number}")
        messages: list[dict[str, str]] = []
        cached = earlier = last = 0
        for _ in range(turns):
            text = "sort " + " ".join(rng.choices(string.ascii_lowercase, k=48))
            messages.append({"role": "user", "content": text})
            body = {"model": "dllm", "messages": messages, "max_tokens": 16}
            reply = web.post("/v1/chat/completions", json=body).raise_for_status().json()
            messages.append(
                {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
            )
            cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            earlier, last = earlier + last, reply["usage"]["total_tokens"]
        return cached, earlier

    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as web,
        ThreadPoolExecutor(conversations) as pool,
    ):
        counts = list(pool.map(converse, range(conversations)))
    return sum(cached for cached, _ in counts) / sum(earlier for _, earlier in counts)


@contextlib.contextmanager
def ray_cluster(cores: Sequence[int]) -> Iterator[Any]:
    """A node for each count of cores, which need not exist."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, RAY_VARIABLES, RAY_TMPDIR=folder),
    ):
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for index, count in enumerate(cores):
                head: dict[str, Any] = {} if index else {"include_dashboard": False}
                cluster.add_node(
                    num_cpus=count, node_ip_address="127.0.0.1", object_store_memory=1 << 28, **head
                )
            ray.init(cluster.address, logging_level=logging.WARNING)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
