"""Tells a line's own keys from its parameters. Plugins add parameters, so the model is asked."""

import logging
import re

from dllm_client.commands.batch.tasks import Task
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.hints import HINT, nearest

logger = logging.getLogger(__name__)

SLIP_LIKENESS = 0.8  # nearer than a hint needs, since `topic` and `step` are no slips
USUAL_IN_DATA_SETS = ("label", "choices", "num_tokens")  # though each is near one of ours


class OwnKeys:
    def __init__(self) -> None:
        self._known: set[str] = set()

    def set_aside(self, task: Task) -> None:
        """Moves the keys that are known to be the user's."""
        for key in [key for key in task.unsorted if key in self._known]:
            task.extra[key] = task.unsorted.pop(key)

    def learn(self, task: Task, refusal: InvalidRequest) -> bool:
        """True if the model refused a key of the line's that is not a slip for one of ours."""
        message = str(refusal)
        near = set(re.findall(f"{HINT}'([^']+)'", message)) - {"confidence"}  # as often data
        for key in task.unsorted:
            if message.startswith(f"unknown parameter {key!r:.30}"):  # a long name is cut short
                if key not in USUAL_IN_DATA_SETS and nearest(key, near, SLIP_LIKENESS):
                    return False
                if key not in self._known:
                    logger.warning("%a is no parameter, so it comes back under extra", key)
                self._known.add(key)
                return True
        return False
