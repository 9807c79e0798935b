"""What a run shows in the terminal: a live bar, and one line for each epoch."""

from plait.core import progress
from plait.core.notices import printable
from plait.train.loop.run import Epoch, Observer, Run
from plait.train.step.fused import StepResult


class Display(Observer):
    """Writes to standard error. Where that is not a terminal, only the lines appear."""

    def __init__(self, *, enabled: bool) -> None:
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

    def before_run(self, run: Run) -> None:
        if run.step:
            self.line(f"resuming after {run.where()}")
        if run.criterion:
            self.line(f"the best epoch is the one with {run.criterion}")
        self._task = self._bar.add_task("starting", total=run.steps, completed=run.step, figures="")
        self._bar.start()
        progress.viewers.append(self._show)

    def _show(self, text: str) -> None:
        self._bar.update(self._task, figures=text)

    def after_step(self, run: Run, result: StepResult) -> None:
        at = run.position
        self._bar.update(
            self._task,
            description=f"epoch {at.epoch + 1}/{run.options.epochs}",
            completed=run.step,
            figures=f"{run.samples_per_second:,.0f} samples/s  loss {at.loss_sum / at.samples:.4f}",
        )

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        self.line(f"epoch {epoch.epoch}/{run.options.epochs}  {epoch}")

    def after_run(self, run: Run, error: BaseException | None) -> None:
        if self._show in progress.viewers:
            progress.viewers.remove(self._show)
        self._bar.stop()

    def line(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)
