import gc
import importlib.util

import pytest

from dllm_backend.collector import calm_collector, collect_seldom
from dllm_backend.workers.sglang import cpu

collect_seldom()
pytest.register_assert_rewrite("support")
if importlib.util.find_spec("sglang"):
    cpu.adapt()  # before transformers' models import the torchvision that SGLang brings

from dllm_client import Client
from support import checkpoints
from support.engine import Engine
from support.server import Server, wait_for_stopped_servers


def pytest_addoption(parser):
    parser.addoption("--worker", default="torch", help="The worker for tests/conformance.")


def pytest_collection_finish():
    calm_collector()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton 3.9 reports its frozen objects as leaks at exit


@pytest.fixture(scope="session", autouse=True)
def every_server_exits():
    yield
    wait_for_stopped_servers()


@pytest.fixture(autouse=True)
def wide_batches_overlap_too(monkeypatch):
    """Or a test's batch could be too large to look ahead, and the test would not show it."""
    monkeypatch.setattr("dllm_backend.scheduler.overlap.SPARE_ROWS", 4096)


@pytest.fixture(scope="session")
def sdar(tmp_path_factory):
    return checkpoints.sdar(tmp_path_factory.mktemp("sdar"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module", params=[False, True], ids=["in-turn", "overlapped"])
def engine(request, sdar):
    with Engine(sdar.folder, overlap=request.param) as engine:
        yield engine


@pytest.fixture(scope="session")
def bundled():
    with Engine() as engine:
        yield engine


@pytest.fixture(scope="session")
def server():
    """The bundled model, with the gateway and the `faulty` algorithm."""
    with Server("--plugins", "load.faulty_plugin", openai=True) as server:
        yield server


@pytest.fixture(params=["grpc", "http"])
def client(request, server):
    with Client(getattr(server, request.param)) as client:
        yield client


@pytest.fixture(scope="session")
def agent_server():
    with Server("--model", "bundled:agent", openai=True) as server:
        yield server
