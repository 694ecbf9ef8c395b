"""Two ranks under tritonserver."""

import signal

import psutil
import pytest

from dllm_client import Client, Unavailable
from load.faulty_plugin import ENDLESS
from support.engine import user
from support.server import Server, eventually, is_alive


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_they_answer_on_loopback_and_end_together(sent):
    flags = "--tensor-parallel-size=2", "--plugins=load.faulty_plugin", "--stall-timeout=8"
    with Server(*flags) as server, Client(server.grpc) as client:
        assert client.generate(user("spell 1207")).text == "one thousand two hundred seven"
        processes = server.descendants()
        sockets = [own for process in processes for own in process.net_connections()]
        listening = {own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN}
        assert all(address.endswith("127.0.0.1") for address in listening)
        next(stream := client.stream("x", **ENDLESS))
        (rank,) = [own for own in processes if "follower" in " ".join(own.cmdline())]
        rank.send_signal(sent)
        with pytest.raises(Unavailable, match="engine_down"):
            list(stream)
        assert server.process.wait(60) == 1
        cause = "rank 1 exited" if sent == signal.SIGKILL else "stall_timeout"
        assert cause in server.log.splitlines()[-1]
        eventually(lambda: not any(map(is_alive, processes)))
