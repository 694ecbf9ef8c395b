"""Starts a server on free loopback ports, and reads its metrics and memory."""

import contextlib
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from load.faults import refuse_faults

COMMAND = Path(sys.executable).with_name("dllm-triton")


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    http: str
    grpc: str
    metrics: str
    start_s: float

    def metric(self, name: str) -> float:
        """The sum over all labels, and all names that the pattern matches."""
        text = httpx.get(self.metrics, verify=False).text
        return sum(map(float, re.findall(rf"^dllm_{name}{{.*}} (\S+)$", text, re.M)))


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def resident_bytes(process: psutil.Process) -> int:
    """Uses RSS, because a process's share of common pages moves with what else is running."""
    return sum(member.memory_info().rss for member in family(process))


def shared_regions(process: psutil.Process) -> set[str]:
    """The files in /dev/shm that it has mapped. psutil would also count each mapping's pages."""
    return set(re.findall(r" (/dev/shm/\S+)$", Path(f"/proc/{process.pid}/maps").read_text(), re.M))


def free_ports(count: int) -> list[int]:
    """Picks ports below 32768, which the kernel won't hand out while a server starts."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(range(10000, 32768), 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("no port is free")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(
    command: Sequence[object], ready_url: str, *, may_fail: bool = False
) -> Iterator[psutil.Process]:
    """Raises at the end if one of its passes or requests has failed, unless they `may_fail`."""
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 600
            with httpx.Client(timeout=60, verify=False) as web:
                while not _answers(web, ready_url):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"{command[0]} did not start")
                    time.sleep(0.1)
            yield psutil.Process(process.pid)
            if not may_fail:
                log.seek(0)
                refuse_faults(log.read())
        except Exception:
            log.seek(0)
            print(f"The log of {command[0]} ends:\n{log.read()[-4000:]}", file=sys.stderr)
            raise
        finally:
            members = family(psutil.Process(process.pid)) if process.poll() is None else []
            process.terminate()
            for straggler in psutil.wait_procs(members, timeout=15)[1]:
                straggler.kill()


@contextlib.contextmanager
def serve(*flags: object, command: Path = COMMAND, may_fail: bool = False) -> Iterator[Server]:
    http, grpc, metrics = free_ports(3)
    ports = ["--http-port", http, "--grpc-port", grpc, "--metrics-port", metrics]
    url = f"http://127.0.0.1:{http}"
    started = time.monotonic()
    arguments = [command, "serve", *ports, *flags]
    # Triton loads its models before it opens any port, and it opens this one last.
    metrics_url = f"http://127.0.0.1:{metrics}/metrics"
    with running(arguments, metrics_url, may_fail=may_fail) as process:
        seconds = time.monotonic() - started
        yield Server(process, url, f"grpc://127.0.0.1:{grpc}", metrics_url, seconds)


def _answers(web: httpx.Client, url: str) -> bool:
    try:
        return web.get(url).is_success
    except httpx.HTTPError:
        return False
