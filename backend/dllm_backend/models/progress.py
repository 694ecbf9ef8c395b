"""A download's bytes, as lines of the log. Triton's models have no terminal for a bar."""

import io
import logging
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

logger.setLevel(logging.INFO)  # the commands that log only warnings download too

EVERY_S = 3


class LoggedProgress(tqdm):  # type: ignore[misc]
    """The hub makes several of these. One counts the bytes that have been written."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._counts_bytes = str(options.get("desc")).startswith("Reconstructing")
        self._shown = 0
        ours = {"file": io.StringIO(), "disable": False, "mininterval": EVERY_S, "miniters": 0}
        super().__init__(*arguments, **options | ours)

    def display(self, *_: object, **__: object) -> None:
        if self._counts_bytes and self.n >= self._shown + 1e6:
            self._shown = self.n
            logger.info("downloaded %.0f of %.0f MB", self.n / 1e6, self.total / 1e6)
