"""Whether a request can have drafts."""

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.algorithms.traits import traits_of
from dllm_backend.batch import Capacity
from dllm_backend.errors import InvalidRequest
from dllm_backend.request import DraftStates


def choose_drafts(
    asked: DraftStates | None,
    default: DraftStates,
    algorithm: Algorithm,
    grammar_field: str | None,
    capacity: Capacity,
) -> DraftStates:
    """Where drafts can't apply, a number that was asked for is refused, and all else means 0."""
    if not capacity.takes_drafts:
        obstacle = "the sglang worker"
    elif not traits_of(type(algorithm)).is_built_in:
        obstacle = f"{algorithm.name}, which is a plugin"
    elif algorithm.canvas_kind != "masks":
        obstacle = (
            f"{algorithm.name}, whose canvas starts from {algorithm.canvas_kind} and not from masks"
        )
    elif grammar_field:
        obstacle = f"the grammar of {grammar_field}"
    else:
        return default if asked is None else asked
    if asked and asked != "auto":
        raise InvalidRequest(f"draft_states is {asked}: drafts don't work with {obstacle}")
    return 0
