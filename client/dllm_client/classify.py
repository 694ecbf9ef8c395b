"""Label probabilities from one read-only pass."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.results import Completion


def read_parameters(
    labels: Sequence[str], template: str, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    if isinstance(labels, str) or len({label.strip() for label in labels}) < max(2, len(labels)):
        raise InvalidRequest("labels must be a list of two or more different texts")
    fixed = {"diffusion_read_only": True, "diffusion_max_steps": 1, "diffusion_constrained": True}
    return {**parameters, **fixed, "labels": list(labels), "template": template}


def probabilities(labels: Sequence[str], completion: Completion) -> list[dict[str, float]]:
    """For each slot that the pass filled. A label's spellings count together."""
    holes = []
    for entry in completion.logprobs:
        if entry.step:
            shares = dict.fromkeys(map(str.strip, labels), 0.0)
            for spelling in entry.alternatives:
                shares[spelling.token.strip()] += math.exp(spelling.logprob)
            holes.append({label: shares[label.strip()] for label in labels})
    return holes
