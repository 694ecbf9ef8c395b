"""Tells the keys of a JSON line that are the user's data from those that are parameters."""

import logging
from collections.abc import Collection
from functools import lru_cache

from dllm_client.protocol.hints import nearest

logger = logging.getLogger(__name__)

# Parameters with names that data sets use as often.
AMBIGUOUS_KEYS = ("choice", "labels", "template", "suffix")
CLIENTS_PARAMETERS = ("images", "tools", "request_id")
SLIP_LIKENESS = 0.8  # nearer than a hint needs, since `topic` and `step` are no slips
USUAL_IN_DATA_SETS = ("label", "choices", "num_tokens")  # though each is near one of ours


class Keys:
    def __init__(self, parameters: Collection[str]) -> None:
        """Plugins add parameters, so their names come from the model."""
        self._parameters = frozenset(parameters)

    def is_data(self, key: str, value: object) -> bool:
        """A slip for a parameter is none, so that the model refuses it with a hint."""
        if key == "confidence":
            return value not in ("model", "sampled")
        if key in self._parameters or key in CLIENTS_PARAMETERS:
            return key in AMBIGUOUS_KEYS  # the run has stopped for any that is still in doubt
        return _is_no_slip(key, self._parameters)


@lru_cache(1024)  # which also keeps the notice to one
def _is_no_slip(key: str, parameters: frozenset[str]) -> bool:
    meant = None if key in USUAL_IN_DATA_SETS else nearest(key, parameters, SLIP_LIKENESS)
    if meant in (None, "confidence"):
        logger.warning("%.80a is no parameter, so it comes back under extra", key)
        return True
    return False
