"""`dllm-triton generate --watch`: redraws the block in the terminal as it settles."""

import sys
import time
from collections.abc import Iterable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dllm_client.commands.terminal import harmless, show
from dllm_client.protocol.results import Canvas, Completion, join

HOLE = " ░░"


def watch(chunks: Iterable[Completion]) -> str:
    started = time.monotonic()
    seen = []
    text = ""
    if sys.stdout.isatty():
        with Live(console=Console(), auto_refresh=False, transient=True) as live:
            for chunk in chunks:
                seen.append(chunk)
                text += chunk.text
                live.update(draw(text, chunk.canvas), refresh=True)
        show(text)
    else:
        for chunk in chunks:
            seen.append(chunk)
            show(chunk.text)
    show("\n")
    whole = join(seen)
    seconds = time.monotonic() - started
    assert whole.stats
    count, passes = len(whole.token_ids), whole.stats.passes
    print(
        f"{count} tokens in {passes} passes: "
        f"{count / passes:.1f} tokens a pass, {count / seconds:.1f} tokens/s",
        file=sys.stderr,
    )
    return whole.text


def draw(text: str, canvas: Canvas | None) -> Text:
    snapshot = Text(harmless(text))
    if canvas and not canvas.finished:
        for slot in canvas.slots:
            spelling = HOLE if slot.token is None else harmless(slot.token)
            snapshot.append(spelling, "bright_black" if slot.open else "bold green")
    return snapshot
