"""Chooses a model's kernels. None but plain torch is used until it has passed a check here.

The choice is made as a site's first layer is built, so that the others can pack their weights for
the winner at once, and loading never holds the model twice. A *site* is all the layers of one kind
and shape, and a *class of rows* is a range of batch sizes that share a kernel.
"""

import functools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch

from dllm_backend.errors import StartupError
from dllm_backend.kernels import target, tuning
from dllm_backend.kernels.operation import (
    PLAIN,
    TOLERANCES,
    Candidate,
    Fault,
    Operation,
    find_fault,
)
from dllm_backend.kernels.target import Target

logger = logging.getLogger(__name__)

T = TypeVar("T")
Mode = Literal["auto", "untuned", "plain"]
Build = Callable[[Candidate[Any]], Any]

PROGRESS_S = 10
# Timing cycles through copies of a layer's weights, this many bytes in all, to defeat the caches.
CPU_COLD_BYTES, GPU_COLD_BYTES, MAX_COPIES = 48 << 20, 256 << 20, 16


@dataclass(frozen=True, slots=True)
class KernelChoice:
    """The kernel of one site, for one class of rows."""

    kind: str
    shape: str
    max_rows: int
    name: str
    can_be_captured: bool
    is_in_forward_pass: bool
    timings: tuning.Timings


class _StartOver(Exception):
    """A kernel that earlier layers were built with has given a wrong result for a later one."""


class Kernels:
    def __init__(self, bare: Target, mode: Mode) -> None:
        """`self.target` is `bare` with the compilers that work on this machine."""
        self.target, self.mode = bare, mode
        self.fallbacks = 0  # fast paths that failed on this machine, and were replaced
        self.checks, self.checking_s = 0, 0.0
        self.untimed = 0  # choices left for the next start, because tuning ran out of time
        try:
            self.target = bare if mode == "plain" else _with_compilers(bare)
        except target.NoCompiler as error:
            self.fall_back(f"passes will be slower, because {error}")
        self._sites: dict[str, list[KernelChoice]] = {}  # a choice for each class of rows
        self._checked: set[tuple[str, int, str]] = set()  # a site, a class and a candidate
        self._rejected: set[tuple[str, str]] = set()  # a site or a whole kind, and a candidate
        self._profile = tuning.Profile(self.target)
        self._tuner = tuning.Tuner(self.target)
        self._report_at = time.monotonic() + PROGRESS_S

    @property
    def choices(self) -> list[KernelChoice]:
        return [choice for own in self._sites.values() for choice in own]

    @property
    def timing_s(self) -> float:
        return self._tuner.spent_s

    def build(self, make_model: Callable[[], T]) -> T:
        """Makes the model again if a kernel that it was given turns out to be wrong."""
        while True:
            try:
                return make_model()
            except _StartOver:
                logger.info("loading again, without that kernel")
                self._sites.clear()
                self.untimed = 0

    @torch.inference_mode()
    def kernels_for(self, operation: Operation[Any]) -> list[Any]:
        """One for each class of rows. Classes that chose alike share one packing of the weights."""
        built: dict[str, Any] = {}

        def build(candidate: Candidate[Any]) -> Any:
            if candidate.name not in built:
                built[candidate.name] = candidate.build()
            return built[candidate.name]

        if operation.site not in self._sites:
            self._sites[operation.site] = self._choose(operation, build)
        choices = self._sites[operation.site]
        return [build(_find(operation, choice.max_rows, choice.name)) for choice in choices]

    def fall_back(self, message: str) -> None:
        self.fallbacks += 1
        logger.warning("%s", message)

    def can_capture(self, rows: int, *, with_decision: bool) -> bool:
        """Whether a CUDA graph can hold every kernel of a pass that has this many rows."""
        used = (next(c for c in own if rows <= c.max_rows) for own in self._sites.values())
        return all(c.can_be_captured for c in used if with_decision or c.is_in_forward_pass)

    def summary(self) -> list[str]:
        """How they were chosen, and then which they are."""
        if self.mode == "plain":
            return ["plain: torch's own operators"]
        how = [f"{self.checks} checked in {self.checking_s:.1f} s", f"{self.fallbacks} replaced"]
        if self.mode == "auto":
            how += [f"tuned in {self.timing_s:.1f} s" if self.timing_s else "tuned before"]
            how += [f"{self.untimed} left to tune at the next start"] * bool(self.untimed)
        names: dict[str, dict[str, None]] = defaultdict(dict)
        for choice in self.choices:
            names[choice.kind][choice.name.partition(" ")[0]] = None
        which = "; ".join(f"{kind}: {', '.join(own)}" for kind, own in names.items())
        return [f"{self.mode}: {', '.join(how)}", which]

    def _choose(self, operation: Operation[Any], build: Build) -> list[KernelChoice]:
        ranked = {rows: self._rank(operation, rows, build) for rows in operation.row_classes}
        while True:  # a failure in one class removes the candidate from the classes before it
            rejected = len(self._rejected)
            chosen = {
                rows: next(own for own in order if self._passes(operation, rows, own, build))
                for rows, (order, _) in ranked.items()
            }
            if rejected == len(self._rejected):
                break
        if any((choice.kind, choice.name) in self._rejected for choice in self.choices):
            raise _StartOver
        for rows, own in chosen.items():
            logger.debug("%s, up to %d rows: %s", operation.site, rows, own.name)
        return [
            KernelChoice(
                kind=operation.kind,
                shape=operation.shape,
                max_rows=rows,
                name=own.name,
                can_be_captured=own.can_be_captured,
                is_in_forward_pass=operation.is_in_forward_pass,
                timings=ranked[rows][1],
            )
            for rows, own in chosen.items()
        ]

    def _rank(
        self, operation: Operation[Any], rows: int, build: Build
    ) -> tuple[list[Candidate[Any]], tuning.Timings]:
        candidates = operation.candidates(rows)
        assert candidates[-1].name == PLAIN
        if self.mode == "plain":
            return candidates[-1:], {}
        for own in candidates[:-1]:
            if cause := self._profile.fatal.get(f"{operation.site}: {own.name}"):
                fault = Fault(f"broke the GPU's context at an earlier start ({cause})", False)
                self._reject(operation, own, fault)
        candidates = [own for own in candidates if not self._is_rejected(operation, own)]
        # A kernel that can't be captured makes its whole step run without a CUDA graph, a cost
        # that its own timing does not show. Only the largest passes hide the launch overhead.
        is_large = rows == self.target.max_rows and len(operation.row_classes) > 1
        needs_graph = self.target.is_gpu and not is_large
        rivals = [own for own in candidates if own.can_be_captured or not needs_graph]
        # Ranks that repeat some work must round alike, or they could choose different experts.
        is_repeated = self.target.ranks.size > 1 and not operation.is_sliced
        if self.mode == "untuned" or not operation.is_tuned or is_repeated or len(rivals) < 2:
            return candidates, {}
        key = f"{operation.site}, up to {rows} rows: {', '.join(own.name for own in rivals)}"
        if key not in self._profile.timings:
            try:
                self._profile.timings[key] = self._time(operation, rows, rivals, build)
                self._profile.save()  # now, since the start may be cut short
            except tuning.OutOfTime:
                self.untimed += 1
        timings = self._profile.timings.get(key, {})
        return tuning.rank(candidates, timings), timings

    def _time(
        self, operation: Operation[Any], rows: int, candidates: list[Candidate[Any]], build: Build
    ) -> tuning.Timings:
        @functools.cache
        def copies() -> list[Operation[Any]]:
            cold_bytes = CPU_COLD_BYTES if self.target.device.type == "cpu" else GPU_COLD_BYTES
            size = operation.weight_bytes
            count = min(MAX_COPIES, math.ceil(cold_bytes / size)) if size else 1
            return [operation.with_copied_weights() for _ in range(count - 1)]

        def build_layers(candidate: Candidate[Any]) -> list[Any]:
            self._report_progress(operation)
            others = (_find(copy, rows, candidate.name).build() for copy in copies())
            return [build(candidate), *others]

        def leave_out(candidate: Candidate[Any], error: Exception) -> None:
            self._require_live_device(operation, candidate, error)
            logger.debug("%s can't be timed for %s: %r", candidate.name, operation.site, error)

        trials = functools.partial(operation.trials, rows)
        return self._tuner.measure(candidates, build_layers, trials, leave_out)

    def _passes(
        self, operation: Operation[Any], rows: int, candidate: Candidate[Any], build: Build
    ) -> bool:
        if candidate.name == PLAIN:
            return True
        key = operation.site, rows, candidate.name
        if not self._is_rejected(operation, candidate) and key not in self._checked:
            self._report_progress(operation)
            if fault := self._check(operation, rows, candidate, build):
                self._reject(operation, candidate, fault)
            self._checked.add(key)
        return not self._is_rejected(operation, candidate)

    def _check(
        self, operation: Operation[Any], rows: int, candidate: Candidate[Any], build: Build
    ) -> Fault | None:
        tolerance = TOLERANCES[self.target.dtype]
        started = time.perf_counter()
        try:
            kernel = build(candidate)
            started = time.perf_counter()  # packing the weights counts as loading, not checking
            trials = operation.trials(rows)
            return find_fault(kernel, trials, tolerance + candidate.tolerance)
        except torch.OutOfMemoryError:
            raise  # no fault of the kernel's, and a step would need more
        except Exception as error:
            self._require_live_device(operation, candidate, error)
            return Fault(f"raised {error!r:.300}", is_wrong_result=False)
        finally:
            self.checks += 1
            self.checking_s += time.perf_counter() - started

    def _reject(self, operation: Operation[Any], candidate: Candidate[Any], fault: Fault) -> None:
        if not self._is_rejected(operation, candidate):
            scope = operation.kind if fault.is_wrong_result else operation.site
            self._rejected.add((scope, candidate.name))
            self.fall_back(
                f"the kernel {candidate.name!r} is replaced: for {operation.site}, "
                f"it {fault.description}"
            )

    def _is_rejected(self, operation: Operation[Any], candidate: Candidate[Any]) -> bool:
        scopes = operation.kind, operation.site
        return any((scope, candidate.name) in self._rejected for scope in scopes)

    def _require_live_device(
        self, operation: Operation[Any], candidate: Candidate[Any], error: Exception
    ) -> None:
        """After a kernel's illegal access, nothing more can run in this process."""
        try:
            target.synchronize(self.target.device)
        except RuntimeError:
            self._profile.fatal[f"{operation.site}: {candidate.name}"] = f"{error!r:.200}"
            self._profile.save()
            raise StartupError(
                f"the kernel {candidate.name!r} for {operation.site} broke the GPU's context "
                f"({error!r:.200}); start again to do without it, or set kernels to plain"
            ) from None

    def _report_progress(self, operation: Operation[Any]) -> None:
        if time.monotonic() > self._report_at:
            self._report_at = time.monotonic() + PROGRESS_S
            logger.info("compiling and trying kernels, now for %s", operation.site)


def _with_compilers(bare: Target) -> Target:
    if not bare.is_gpu:
        return replace(bare, c=target.build_c_kernels())
    if bare.capability < target.AMPERE:
        logger.info("this card is older than Ampere, so it gets torch's own kernels")
        return bare
    target.require_triton()
    return replace(bare, has_triton=True)


def _find(operation: Operation[Any], rows: int, name: str) -> Candidate[Any]:
    return next(candidate for candidate in operation.candidates(rows) if candidate.name == name)
