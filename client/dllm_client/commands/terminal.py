"""Writing to a terminal: a model's text made safe to show, and a progress bar."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# C0 and C1 controls but tab and newline, and the marks that reorder text.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show(text: str) -> None:
    """A terminal gets control characters spelled out. A pipe gets the text as it is."""
    sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Gives the call that counts one more."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    is_shown = total > 1 and (console.is_terminal or console.is_jupyter)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # What is printed meanwhile goes above the bar, but a pipe's must stay in the pipe.
    with Progress(
        *columns, console=console, disable=not is_shown, redirect_stdout=sys.stdout.isatty()
    ) as progress:
        bar = progress.add_task(title, total=total, completed=done)
        yield lambda: progress.advance(bar)
