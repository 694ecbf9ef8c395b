"""How `dllm-triton serve` and the model inside tritonserver talk: through files in one folder.

Triton tells a model of a shutdown only once its requests have ended, and buries the cause of a
failed start in its log.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

CONTROL_PARAMETER = "control_folder"  # in config.pbtxt; only `serve` sets it


@dataclass(frozen=True)
class Signal:
    path: Path | None

    def send(self, text: str = "") -> None:
        if self.path:
            draft = self.path.with_suffix(".draft")
            draft.write_text(text, "utf-8")
            draft.replace(self.path)

    def renew(self) -> None:
        """Never fails: losing the folder must not stop the caller's real work."""
        with contextlib.suppress(OSError):
            if self.path:
                self.path.touch()

    def renewed_at(self) -> int | None:
        try:
            return self.path.stat().st_mtime_ns if self.path else None
        except OSError:
            return None

    def is_sent(self) -> bool:
        return self.path is not None and self.path.exists()

    def text(self) -> str | None:
        return self.path.read_text("utf-8") if self.path and self.is_sent() else None


class Control:
    """With no folder, as under a stock tritonserver, signals go nowhere."""

    def __init__(self, folder: Path | None) -> None:
        self.drain = Signal(folder and folder / "drain")  # to the model
        self.heartbeat = Signal(folder and folder / "heartbeat")  # of the thread that responds
        self.drained = Signal(folder and folder / "drained")
        self.failed = Signal(folder and folder / "failed")  # with the cause
