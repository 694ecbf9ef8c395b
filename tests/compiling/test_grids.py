"""At the real shapes, each of our matmuls has programs for a large card's multiprocessors."""

import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from triton.runtime.jit import JITFunction

from dllm_backend.kernels import target
from dllm_backend.kernels.linear import make_head, make_linear
from dllm_backend.kernels.linear.quantized import INT4, QuantizedWeight
from dllm_backend.kernels.mixture.router import Router, RoutingRule
from load.gpu.models import MODELS
from support.kernels import Unchecked, built
from support.mixtures import make_experts, skewed_routes

ROWS = 17, 32, 33, 64, 65, 128, 129, 256, 257, 511  # both ends of each class
NAMES = [name for name, model in MODELS.items() if model.quantization == "none"]


@contextmanager
def launches():
    grids = []

    def note(kernel, *arguments, grid, **options):
        grids.append((kernel.fn.__name__, grid))

    with (
        mock.patch.object(JITFunction, "run", note),
        mock.patch.object(target, "IS_INTERPRETED", True),
    ):
        yield grids


def int4(outputs, inputs):
    """Its memory is never touched."""
    codes = torch.empty(outputs, inputs // 2, dtype=torch.uint8)
    scales = torch.empty(outputs, inputs // 32, dtype=torch.bfloat16)
    return QuantizedWeight(INT4, inputs, 32, codes, scales, torch.empty(outputs))


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", NAMES)
def test_dense_layers_and_heads(name):
    s = MODELS[name].sizes
    attention = [
        ((s.heads + 2 * s.kv_heads) * s.head_dim, s.hidden),
        (s.hidden, s.heads * s.head_dim),
    ]
    if "gemma" in name:  # its global layers
        attention += [((s.heads + 2) * 512, s.hidden), (s.hidden, s.heads * 512)]
    mlps = [own for n in (s.mlp, s.expert_mlp) if n for own in ((2 * n, s.hidden), (s.hidden, n))]
    with launches() as grids:
        kernels = Unchecked(dtype=torch.bfloat16)
        layers = [(make_linear(kernels, int4(*own)), own[1]) for own in attention + mlps]
        for layer, inputs in [*layers, (make_head(kernels, int4(s.vocab, s.hidden)), s.hidden)]:
            for rows in ROWS:
                grids.clear()
                for candidate in next(own for n, own in layer.listed.items() if rows <= n):
                    if candidate.name.startswith("tiled"):
                        candidate.build()(half(rows, inputs))
                assert len(grids) == 2
                assert min(math.prod(grid) for _, grid in grids) >= 100, (layer.site, rows)


@pytest.mark.parametrize("name", [name for name in NAMES if MODELS[name].sizes.experts])
def test_routers_and_experts(name):
    """Only programs with rows count, even if every row chooses the same eight experts."""
    s = MODELS[name].sizes
    with launches() as grids:
        kernels = Unchecked(dtype=torch.bfloat16)
        router = Router(kernels, torch.empty(s.experts, s.hidden), RoutingRule(8))
        inner, down = (
            [int4(s.expert_mlp, s.hidden)] * s.experts,
            [int4(s.hidden, s.expert_mlp)] * s.experts,
        )
        experts = make_experts(kernels, inner, inner, down, 8)
        for rows in ROWS:
            router(half(rows, s.hidden), torch.arange(rows))
            assert math.prod(dict(grids)["logits_kernel"]) >= 100
            for kernel_name, kernel in built(experts, rows).items():
                if kernel_name.startswith("tiled"):
                    grids.clear()
                    kernel(half(rows, s.hidden), skewed_routes(rows, s.experts, 8))
                    tiles = 8 * math.ceil(rows / kernel._tile[0])
                    assert [columns * tiles >= 100 for _, (columns, _) in grids] == [True, True]
