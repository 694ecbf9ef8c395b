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
NOWHERE = Path(os.devnull)  # no folder can be in it


@dataclass(frozen=True)
class Signal:
    """It never fails: losing the folder, or having none, must not stop the caller's real work."""

    path: Path

    def send(self, text: str = "") -> None:
        with contextlib.suppress(OSError):
            temporary = self.path.with_suffix(".tmp")
            temporary.write_text(text, "utf-8")
            temporary.replace(self.path)

    def renew(self) -> None:
        with contextlib.suppress(OSError):
            self.path.touch()

    def renewed_at(self) -> int | None:
        with contextlib.suppress(OSError):
            return self.path.stat().st_mtime_ns
        return None

    def is_sent(self) -> bool:
        return self.path.exists()

    def text(self) -> str | None:
        with contextlib.suppress(OSError):
            return self.path.read_text("utf-8")
        return None


class Controls:
    """The side of `serve`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.drain = Signal(root / "drain")
        self.origins = Signal(root / "origins")  # of the settings, as JSON

    def models(self) -> list["Control"]:
        return [Control(self._root, int(folder.name)) for folder in self._root.glob("stubs/*")]


class Control:
    """One model's side, by its process. Under a stock tritonserver, signals go nowhere."""

    def __init__(self, root: Path, pid: int) -> None:
        self.pid, self.shared = pid, Controls(root)
        self._folder = folder = root / "stubs" / str(pid)
        # Of the thread that responds. It is there from the model's start until it is unloaded.
        self.heartbeat = Signal(folder / "heartbeat")
        self.drained = Signal(folder / "drained")
        self.failed = Signal(folder / "failed")  # with the cause
        self.cannot_chat = Signal(folder / "cannot-chat")  # with the model's name

    @classmethod
    def of_this_process(cls) -> "Control":
        root = Path(os.environ.get(FOLDER_VARIABLE) or NOWHERE)
        control = cls(root, os.getpid())
        control.close()  # a process that failed to start may have had this id
        if root != NOWHERE:
            control._folder.mkdir(parents=True)
        return control

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
