"""A progress bar on standard error, where a person is watching."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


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
