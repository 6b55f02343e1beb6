"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from rtiod_runtime.errors import escape_unprintable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_observers: list[Callable[[float], None]] = []


def print_message(message: str) -> None:
    """Print one line to standard error. Unprintable characters, as from a file name, become spaces."""
    console.print(escape_unprintable(message))


@contextmanager
def observe_progress(observer: Callable[[float], None]) -> Iterator[None]:
    """Call `observer` with the completed fraction whenever a progress bar is updated."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@contextmanager
def show_progress(title: str, total: float, hidden: bool = False) -> Iterator[Callable[[float, str], None]]:
    """Yield `update(completed, note)`. Without a terminal, log a line for each tenth of `total`."""
    columns = (TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    note_column = TextColumn("{task.description}", markup=False)
    is_interactive = console.is_terminal and not hidden
    with Progress(
        *columns, note_column, console=console, transient=True, disable=not is_interactive, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        logged_at, logged_tenths = bar.get_time(), 0

        def update(completed: float, note: str) -> None:
            nonlocal logged_at, logged_tenths
            bar.update(task, completed=completed, description=note)
            for observer in _observers:
                observer(completed / total)
            tenths = int(10 * completed / total)
            if not is_interactive and not hidden and tenths > logged_tenths and bar.get_time() > logged_at + 5:
                logged_at, logged_tenths = bar.get_time(), tenths
                console.print(f"{title}: {completed / total:.0%} {note}")

        yield update
