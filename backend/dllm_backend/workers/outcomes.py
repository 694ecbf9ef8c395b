"""Reads a step's Reports. Only the canvases that have news become Python objects."""

import numpy as np

from dllm_backend.batch import CanvasOutcome, PassResults
from dllm_backend.kernels.transfer import Indices
from dllm_backend.workers.logprobs import read_logprobs
from dllm_backend.workers.plan import Group


def read_reports(group: Group, reports: Indices, results: PassResults) -> None:
    """`reports` is flat, and may end in padding."""
    table, width, columns = group.table, group.table.key.width, group.table.report_columns
    indices, wants_all = group.indices, group.reports
    if group.guesses:
        reports, members = _true_steps(group, reports, results)
        indices, wants_all = indices[members], wants_all[members]
    else:
        reports = reports.reshape(-1, sum(columns))[: len(indices)]
    fed_at, finite_at = columns.canvas, columns.canvas + columns.fed
    final, tokens, is_finite = reports[:, 0], reports[:, 2 : 2 + width], reports[:, finite_at]
    if not is_finite.all():
        results.not_finite += indices[is_finite == 0].tolist()
    holds_stop = table.is_stop.take(tokens, mode="clip").any(1)
    (news,) = (final | wants_all | holds_stop).nonzero()
    if not len(news):
        return

    rows = zip(indices[news].tolist(), reports[news, :finite_at].tolist(), strict=True)
    for member, (index, row) in zip(news.tolist(), rows, strict=True):
        own_tokens, is_open = row[2 : 2 + width], row[2 + width : 2 + 2 * width]
        unchanged = _common_length(own_tokens, row[fed_at:], row[0])
        if index in results.canvases:
            results.earlier.setdefault(index, []).append(results.canvases[index])
        outcome = results.canvases[index] = CanvasOutcome(
            own_tokens, is_open, row[1], row[0], unchanged
        )
        if table.key.alternatives is not None and (generation := group.batch[index].generation):
            by_slot = np.reshape(reports[member, finite_at + 1 :], (width, -1))
            outcome.logprobs = read_logprobs(
                by_slot, outcome.step, table.key.alternatives, generation
            )


def _true_steps(group: Group, reports: Indices, results: PassResults) -> tuple[Indices, list[int]]:
    """The Reports of the steps that were really taken, in order, and whose each is."""
    columns = group.table.report_columns
    reports = reports.reshape(-1, 1 + group.drafts, sum(columns) + 1)[: len(group.indices)]
    # Only the true canvas's keys and values are in the cache, so only what it was fed counts.
    fed = slice(columns.canvas, columns.canvas + columns.fed)
    reports[:, 1:, fed] = reports[:, :1, fed]
    members, states = [], []
    for member, following in enumerate(reports[..., -1].tolist()):
        path = [0]
        while following[path[-1]] != path[-1]:
            path.append(following[path[-1]])
        results.accepted[int(group.indices[member])] = len(path) - 1
        members += [member] * len(path)
        states += path
    return reports[members, states, :-1], members


def _common_length(first: list[int], second: list[int], most: int) -> int:
    for index in range(most):
        if first[index] != second[index]:
            return index
    return most
