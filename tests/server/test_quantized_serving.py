import pytest

from dllm_client import Client
from support import families
from support.engine import Engine, user
from support.quantized import quantize
from support.server import Server


@pytest.mark.parametrize("name", ["fp8", "int8", "int4", "int4 with zeros", "nvfp4"])
def test_a_quantized_mixture_serves_with_no_setting(tmp_path, name):
    quantized, _ = quantize(families.sdar_moe(tmp_path / "model", width=96).folder, name)
    with Engine(quantized) as engine:
        (expected,) = engine.one(user("hi"), max_tokens=12).samples
    with Server("--model", quantized) as server, Client(server.grpc) as client:
        assert client.generate(user("hi"), max_tokens=12).token_ids == expected.token_ids
