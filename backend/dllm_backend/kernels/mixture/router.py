"""The router: which experts each row goes to, and their shares of its output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels

FEW_ROWS = 256  # on a GPU, passes with more are a class of their own
NUDGE = 1e-4  # of a trial's inputs: far more than rounding, and far less than most margins


@dataclass(frozen=True, slots=True)
class RoutingRule:
    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalizes: bool = True  # the chosen experts' scores, to a sum of 1
    scale: float = 1.0
    expert_scales: Tensor | None = None  # [experts]
    # The rest are for sigmoid scores. They affect the choice, and not the shares.
    bias: Tensor | None = None  # float32 [experts]
    groups: int = 1  # a row chooses within those whose best two experts score most
    kept_groups: int = 1
    block: int = 0  # if not 0, a block of rows chooses within its best `capacity` experts
    capacity: int = 0

    def __str__(self) -> str:
        features = {
            "normalized": self.normalizes,
            "scaled": self.expert_scales is not None,
            "biased": self.bias is not None,
            f"{self.kept_groups} of {self.groups} groups": self.groups > 1,
            f"{self.capacity} for a block of {self.block}": self.block,
        }
        return ", ".join([f"top {self.top_k} by {self.score}", *filter(features.get, features)])


class ByExpert(NamedTuple):
    """Each expert's routes, in any order. A route is a row's choice: row * top_k + choice."""

    counts: Tensor  # int32 [experts]
    routes: Tensor  # int32 [experts, rows]: the first `counts` of each are set


class Routes(NamedTuple):
    chosen: Tensor  # [rows, top_k]
    shares: Tensor  # float32 [rows, top_k]
    by_expert: ByExpert | None = None  # from a kernel that makes it on the way

    def grouped(self, experts: int) -> ByExpert:
        return self.by_expert or group_by_expert(self.chosen, experts)


RouterKernel = Callable[[Tensor, Tensor], Routes]  # ([rows, hidden], [rows] positions)


class Router(Operation[RouterKernel]):
    """It computes in float32 whatever the model does: near-tied scores decide which experts run."""

    kind = "routing"

    def __init__(self, kernels: Kernels, weight: Tensor, rule: RoutingRule) -> None:
        """weight: float32 [experts, hidden]."""
        self._weight, self._rule = weight, rule
        experts, hidden = weight.shape
        bounds = [FEW_ROWS] if kernels.target.is_gpu else []
        super().__init__(kernels, f"{experts}x{hidden}, {rule}", bounds)

    def __call__(self, x: Tensor, positions: Tensor) -> Routes:
        return self.kernel(x.shape[0])(x, positions)

    def candidates(self, max_rows: int) -> list[Candidate[RouterKernel]]:
        found: list[Candidate[RouterKernel]] = []
        if self.target.has_triton:
            from dllm_backend.kernels.cuda import routing

            tile = routing.SMALL_TILE if max_rows <= FEW_ROWS else routing.LARGE_TILE
            kernel = partial(routing.route, self._weight, self._rule, tile)
            found.append(Candidate.of(f"Triton {tile[0]}x{tile[1]}", kernel))
        return [*found, Candidate.of(PLAIN, partial(plain_route, self._weight, self._rule))]

    def trials(self, max_rows: int) -> list[Trial[RouterKernel]]:
        rows, (experts, hidden) = max(1, min(max_rows, 1024) - 3), self._weight.shape
        x, positions = self.noise(rows, hidden), torch.arange(rows, device=self.target.device)
        nudge = NUDGE * self.noise(rows, hidden, dtype=torch.float32).roll(1, 1)
        expected, *nudged = (
            _by_place(plain_route(self._weight, self._rule, own, positions), experts)[0]
            for own in (x, x + nudge, x - nudge)
        )
        # A near-tie may go either way, so rows that a nudge sends elsewhere are left out.
        is_clear = torch.stack([(own != 0) == (expected != 0) for own in nudged]).all(2).all(0)
        kept = is_clear[:, None].float()

        def run(kernel: RouterKernel) -> list[Tensor]:
            return [shares * kept for shares in _by_place(kernel(x, positions), experts)]

        return [Trial(run, lambda: [expected * kept] * 2, tolerance=1e-3)]


def plain_route(weight: Tensor, rule: RoutingRule, x: Tensor, positions: Tensor) -> Routes:
    return Routes(*plain_choose(F.linear(x.float(), weight), rule, positions))


def plain_choose(logits: Tensor, rule: RoutingRule, positions: Tensor) -> tuple[Tensor, Tensor]:
    if rule.score == "softmax":
        scores, ranking = logits.softmax(1), logits
    else:
        scores = logits.sigmoid()
        ranking = scores if rule.bias is None else scores + rule.bias
    if rule.block:
        # A pass holds whole blocks, so a row at a multiple of the block size starts one.
        block = ((positions % rule.block == 0).cumsum(0) - 1)[:, None].expand_as(ranking)
        best = torch.full_like(ranking, -torch.inf).scatter_reduce_(0, block, ranking, "amax")
        ranking = ranking.where(_is_among_best(best, rule.capacity).gather(0, block), -torch.inf)
    elif rule.groups > 1:
        groups = ranking.unflatten(1, (rule.groups, -1))
        is_kept = _is_among_best(groups.topk(2).values.sum(-1), rule.kept_groups)
        ranking = groups.where(is_kept[..., None], -torch.inf).flatten(1)
    chosen = ranking.topk(rule.top_k).indices
    shares = scores.gather(1, chosen)
    if rule.normalizes:
        shares /= shares.sum(1, keepdim=True) + 1e-20
    if rule.expert_scales is not None:
        shares *= rule.expert_scales[chosen]
    return chosen, shares if rule.scale == 1 else shares.mul_(rule.scale)


def group_by_expert(chosen: Tensor, experts: int) -> ByExpert:
    rows, top_k = chosen.shape
    routes = torch.arange(rows * top_k, device=chosen.device).view(rows, top_k)
    none = rows * top_k
    table = chosen.new_full([rows, experts], none).scatter_(1, chosen, routes).T
    return ByExpert((table < none).sum(1).int(), table.sort(1).values.int().contiguous())


def _is_among_best(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)


def _by_place(routes: Routes, experts: int) -> list[Tensor]:
    """The shares as [rows, experts], which no order affects: by the choices, and by the groups.

    A kernel's indices are clamped, since a wrong one must be found out and not followed.
    """
    chosen, shares, _ = routes
    rows, top_k = chosen.shape
    blank = shares.new_zeros(rows, experts)
    counts, listed = routes.grouped(experts)
    is_set = torch.arange(rows, device=counts.device) < counts[:, None]
    listed = listed.long().clamp(0, rows * top_k - 1)
    grouped = blank.T.scatter_add(1, listed // top_k, shares.flatten()[listed] * is_set).T
    return [blank.scatter(1, chosen.clamp(0, experts - 1), shares), grouped]
