"""How `dllm-triton serve` and the models inside tritonserver talk: through files in one folder.

Triton tells a model of a shutdown only once its requests have ended, and buries the cause of a
failed start in its log.
"""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

FOLDER_VARIABLE = "_DLLM_CONTROL_FOLDER"  # only `serve` sets it


@dataclass(frozen=True)
class Signal:
    path: Path | None

    def send(self, text: str = "") -> None:
        if self.path:
            temporary = self.path.with_suffix(".tmp")
            temporary.write_text(text, "utf-8")
            temporary.replace(self.path)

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
        with contextlib.suppress(FileNotFoundError):
            return self.path.read_text("utf-8") if self.path else None
        return None


class Controls:
    """The side of `serve`."""

    def __init__(self, root: Path | None) -> None:
        self._root = root
        self.drain = Signal(root and root / "drain")
        self.origins = Signal(root and root / "origins")  # of the settings, as JSON

    def models(self) -> list["Control"]:
        folders = self._root.glob("stubs/*") if self._root else []
        return [Control(self._root, int(folder.name)) for folder in folders]


class Control:
    """One model's side, by its process. Under a stock tritonserver, signals go nowhere."""

    def __init__(self, root: Path | None, pid: int) -> None:
        self.pid, self.shared = pid, Controls(root)
        self._folder = folder = root and root / "stubs" / str(pid)
        # Of the thread that responds. It is there from the model's start until it is unloaded.
        self.heartbeat = Signal(folder and folder / "heartbeat")
        self.drained = Signal(folder and folder / "drained")
        self.failed = Signal(folder and folder / "failed")  # with the cause

    @classmethod
    def of_this_process(cls) -> "Control":
        root = os.environ.get(FOLDER_VARIABLE)
        control = cls(Path(root) if root else None, os.getpid())
        control.close()  # a process that failed to start may have had this id
        if control._folder:
            control._folder.mkdir(parents=True)
        return control

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
