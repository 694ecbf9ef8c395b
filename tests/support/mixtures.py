"""A layer's experts with no model around them, and the plain sum that they stand for."""

import torch
import torch.nn.functional as F

from dllm_backend.kernels.linear.quantized import dequantize
from dllm_backend.kernels.mixture.experts import Experts, ExpertSizes
from dllm_backend.kernels.mixture.matrices import make_matrices
from dllm_backend.kernels.mixture.router import Routes
from dllm_backend.kernels.rowwise import Gate

ACTIVATIONS = {"silu": F.silu, "gelu": lambda x: F.gelu(x, approximate="tanh")}


def make_experts(kernels, gates, ups, downs, top_k, activation="silu"):
    inner, hidden = gates[0].shape
    sizes, gate = ExpertSizes(len(gates), top_k, hidden, inner), Gate(kernels, inner, activation)
    gate_up = make_matrices(kernels, zip(gates, ups, strict=True))
    return Experts(kernels, sizes, gate_up, gate, make_matrices(kernels, zip(downs)))


def skewed_routes(rows, experts, top_k, device="cpu"):
    """Every row chooses the first expert, and none the second."""
    scores = torch.rand(rows, experts, generator=torch.Generator().manual_seed(rows))
    scores[:, 0], scores[:, 1] = 1.5, -1
    shares, chosen = scores.to(device).topk(top_k)
    return Routes(chosen, shares)


def mixed(x, routes, gates, ups, downs, activation="silu"):
    """Every expert on every row, in float64."""
    x, total = x.double(), 0
    for expert, matrices in enumerate(zip(gates, ups, downs, strict=True)):
        gate, up, down = (dequantize(own).double() for own in matrices)
        share = (routes.shares * (routes.chosen == expert)).sum(1, keepdim=True)
        total += share * (ACTIVATIONS[activation](x @ gate.T) * (x @ up.T) @ down.T)
    return total.float()
