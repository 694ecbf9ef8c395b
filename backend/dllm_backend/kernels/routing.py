"""Sorts a mixture's rows by expert, and mixes the experts' answers back into each row."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels


class Routes(NamedTuple):
    """A row has a route to each of the k experts that it chose. They are sorted by expert."""

    counts: Tensor  # [experts]
    sources: Tensor  # [rows * k]: each route's row
    places: Tensor  # [rows, k]: where each choice stands among the routes


class RoutingKernels(NamedTuple):
    """Each writes its last arguments."""

    route: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    mix: Callable[[Tensor, Tensor, Tensor, Tensor], None]


class Routing(Operation[RoutingKernels]):
    kind = "routing"

    def __init__(self, kernels: Kernels, experts: int, top_k: int, hidden: int) -> None:
        self._experts, self._top_k, self._hidden = experts, top_k, hidden
        super().__init__(kernels, f"{top_k} of {experts} experts, {hidden} wide")

    def route(self, chosen: Tensor) -> Routes:
        """chosen: [rows, k]."""
        return _route(self._kernels[0], chosen, self._experts)

    def mix(self, answers: Tensor, places: Tensor, shares: Tensor) -> Tensor:
        """answers: [rows * k, hidden], by route. places and float32 shares: [rows, k]."""
        return _mix(self._kernels[0], answers, places, shares)

    def candidates(self, max_rows: int) -> list[Candidate[RoutingKernels]]:
        plain = Candidate.of(PLAIN, PLAIN_ROUTING)
        if not self.target.has_triton:
            return [plain]
        from dllm_backend.kernels.cuda import routing as in_triton

        return [Candidate.of("Triton", RoutingKernels(in_triton.route, in_triton.mix)), plain]

    def trials(self, max_rows: int) -> list[Trial[RoutingKernels]]:
        return [self._trial(rows) for rows in self.trial_rows(max_rows)]

    def _trial(self, rows: int) -> Trial[RoutingKernels]:
        shares, chosen = self.noise(rows, self._experts, dtype=torch.float32).topk(self._top_k)
        answers = self.noise(chosen.numel(), self._hidden)
        # Not the candidate's own places: wrong ones would have it read outside `answers`.
        expected = _route(PLAIN_ROUTING, chosen, self._experts)
        return Trial(
            lambda kernels: [
                *_route(kernels, chosen, self._experts),
                _mix(kernels, answers, expected.places, shares),
            ],
            lambda: [*expected, _mix(PLAIN_ROUTING, answers.float(), expected.places, shares)],
        )


def _route(kernels: RoutingKernels, chosen: Tensor, experts: int) -> Routes:
    shapes = [experts], [chosen.numel()], chosen.shape
    routes = Routes(*(chosen.new_empty(shape) for shape in shapes))
    kernels.route(chosen.contiguous(), *routes)
    return routes


def _mix(kernels: RoutingKernels, answers: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    out = answers.new_empty(len(places), answers.shape[1])
    kernels.mix(answers, places, shares.contiguous(), out)
    return out


def plain_route(chosen: Tensor, counts: Tensor, sources: Tensor, places: Tensor) -> None:
    experts = chosen.flatten()
    order = experts.argsort(stable=True)
    counts.zero_().scatter_add_(0, experts, torch.ones_like(experts))  # bincount would wait
    torch.floor_divide(order, chosen.shape[1], out=sources)
    places.view(-1).scatter_(0, order, torch.arange(len(order), device=order.device))


def plain_mix(answers: Tensor, places: Tensor, shares: Tensor, out: Tensor) -> None:
    by_row = answers.index_select(0, places.flatten()).view(*places.shape, -1)
    torch.sum(by_row.mul_(shares[..., None].to(out.dtype)), 1, out=out)


PLAIN_ROUTING = RoutingKernels(plain_route, plain_mix)
