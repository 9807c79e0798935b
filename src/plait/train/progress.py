"""What a run shows in the terminal: a live bar, and one line for each epoch."""

from collections.abc import Iterator
from contextlib import contextmanager

from plait.core.notices import printable


class Display:
    """Writes to standard error. Where that is not a terminal, only the lines appear."""

    def __init__(self, samples: int, done: int, *, enabled: bool) -> None:
        # Not at the top, so that a program that only runs operators starts sooner.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        self._console = Console(stderr=True, quiet=not enabled, highlight=False, markup=False)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[figures]}"),
            TimeRemainingColumn(compact=True),
            TextColumn("left"),
            console=self._console,
            refresh_per_second=4,
            transient=True,
            disable=not (enabled and self._console.is_terminal),
        )
        self._task = self._bar.add_task("compiling", total=samples, completed=done, figures="")

    @contextmanager
    def live(self) -> Iterator[None]:
        with self._bar:
            yield

    def advance(self, title: str, samples: int, rate: float, loss: float) -> None:
        figures = f"{rate:,.0f} samples/s  loss {loss:.4f}"
        self._bar.update(self._task, description=title, advance=samples, figures=figures)

    def line(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)
