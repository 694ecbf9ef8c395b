"""Turns finished blocks into messages, one per request."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from dllm_backend.batch import CanvasOutcome
from dllm_backend.errors import RequestError, internal_error
from dllm_backend.request import Snapshot
from dllm_backend.scheduler.requests import OpenRequests
from dllm_backend.scheduler.sequence import RequestState, Sequence

logger = logging.getLogger(__name__)

T = TypeVar("T")


class OutputProcessor:
    def __init__(self, requests: OpenRequests) -> None:
        self._requests, self._admission = requests, requests.admission

    def send_snapshots(self, unfinished: list[tuple[Sequence, CanvasOutcome]]) -> None:
        """A finished canvas's snapshot goes with its text instead."""
        for sequence, outcome in unfinished:
            self._guarded(sequence.owner, self._requests.stream, self._snapshot(sequence, outcome))

    def send_blocks(self, finished: list[Sequence]) -> None:
        by_request: dict[RequestState, list[Sequence]] = {}
        for sequence in finished:
            by_request.setdefault(sequence.owner, []).append(sequence)
        for state, sequences in by_request.items():
            self._guarded(state, self._score if state.is_scoring else self._advance, sequences)

    def _guarded(
        self, state: RequestState, send: Callable[[RequestState, T], None], what: T
    ) -> None:
        """A grammar, a plugin or the adapter may raise, which must end only this request."""
        try:
            if self._requests.is_open(state):
                send(state, what)
        except RequestError as error:
            self._requests.fail(state, error)
        except Exception:
            logger.exception("could not make a request's output")
            self._requests.fail(state, internal_error("making the output"))

    def _advance(self, state: RequestState, sequences: list[Sequence]) -> None:
        stats, request = self._admission.stats, state.request
        snapshot = None
        may_be_over = False
        for sequence in sequences:
            if outcome := sequence.finished:
                if sequence.sample.is_watched:
                    snapshot = self._snapshot(sequence, outcome)
                stats.observations.append(("steps_per_block", outcome.step))
                stats.generation_tokens_total += sequence.advance()
            if sequence.answer.finish_reason:
                self._admission.remove(sequence)
                may_be_over = True
        if sequences[0].generation and not state.has_output:
            state.has_output = True
            age = time.monotonic() - request.arrival
            stats.observations.append(("time_to_first_token_seconds", age))

        if may_be_over and all(sequence.answer.finish_reason for sequence in state.sequences):
            self._requests.succeed(state, snapshot)
        elif state.streams:
            self._requests.stream(state, snapshot)

    def _score(self, state: RequestState, sequences: list[Sequence]) -> None:
        (sequence,) = sequences
        sequence.advance()
        if sequence.answer.finish_reason:
            self._admission.remove(sequence)
            state.scored_prompt = sequence.answer.take_unsent()
            self._requests.start_samples(state)

    def _snapshot(self, sequence: Sequence, outcome: CanvasOutcome) -> Snapshot:
        assert sequence.canvas
        first = len(sequence.tokens) - sequence.canvas.start
        slots = range(first, min(len(outcome.tokens), first + sequence.answer.tokens_left))
        tokens = [outcome.tokens[slot] for slot in slots]
        mask = self._admission.capacity.mask_token_id
        token_ids = [None if token == mask else token for token in tokens]
        is_open = [bool(outcome.open[slot]) or 0 < outcome.final <= slot for slot in slots]
        return Snapshot(sequence.answer.length, outcome.step, outcome.final > 0, token_ids, is_open)
