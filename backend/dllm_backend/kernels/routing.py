"""Sorts a mixture's rows by expert, and mixes the experts' answers back into each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.kernels.choice import uses_triton


class Routes(NamedTuple):
    """A row has a route to each of the k experts that it chose. They are sorted by expert."""

    counts: Tensor  # [experts]
    sources: Tensor  # [rows * k]: each route's row
    places: Tensor  # [rows, k]: where each choice stands among the routes


def route(chosen: Tensor, experts: int) -> Routes:
    """chosen: [rows, k]."""
    shapes = [experts], [chosen.numel()], chosen.shape
    routes = Routes(*(chosen.new_empty(shape) for shape in shapes))
    if uses_triton(chosen.device):
        from dllm_backend.kernels.triton import routing as in_triton

        in_triton.route(chosen.contiguous(), *routes)
    else:
        plain_route(chosen, *routes)
    return routes


def mix(answers: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    """answers: [rows * k, size], by route. places and shares: [rows, k]."""
    out = answers.new_empty(len(places), answers.shape[1])
    if uses_triton(answers.device):
        from dllm_backend.kernels.triton import routing as in_triton

        in_triton.mix(answers, places, shares.contiguous(), out)
    else:
        plain_mix(answers, places, shares, out)
    return out


def plain_route(chosen: Tensor, counts: Tensor, sources: Tensor, places: Tensor) -> None:
    order = chosen.flatten().argsort(stable=True)
    counts.copy_(chosen.flatten().bincount(minlength=len(counts)))
    torch.floor_divide(order, chosen.shape[1], out=sources)
    places.put_(order, torch.arange(len(order), device=order.device))


def plain_mix(answers: Tensor, places: Tensor, shares: Tensor, out: Tensor) -> None:
    by_row = answers.index_select(0, places.flatten()).view(*places.shape, -1)
    torch.sum(by_row.mul_(shares[..., None].to(out.dtype)), 1, out=out)
