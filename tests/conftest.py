import pytest

pytest.register_assert_rewrite("support")

from support import checkpoints  # noqa: E402
from support.engine import Engine  # noqa: E402
from support.server import Server  # noqa: E402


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
    """The bundled model, with default settings."""
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def smollm_server():
    with Server("--model", checkpoints.SMOLLM) as server:
        yield server
