"""The commands, and the one place where errors become a line of text and an exit status."""

import io
import sys
import time
from typing import Annotated

import typer

from plait.cli.bench import bench
from plait.cli.data import data
from plait.cli.demo import demo
from plait.cli.devices import devices
from plait.cli.evaluate import evaluate
from plait.cli.explain import explain
from plait.cli.export import export
from plait.cli.monitor import monitor, report
from plait.cli.predict import predict
from plait.cli.profile import profile
from plait.cli.reading import Command
from plait.cli.review import review
from plait.cli.size import size
from plait.cli.summary import summary
from plait.cli.train import train
from plait.core import launcher
from plait.core.errors import Error
from plait.core.version import __version__
from plait.dist.engine import end_the_job

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    *(demo, data, train, monitor, report, evaluate, review, explain, predict, export),
    *(summary, size, profile, bench, devices),
):
    app.command(cls=Command)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"plait {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train convolutional networks on generated vector kernels."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names of files can be any bytes.
    try:
        app(prog_name="plait")
    except Error as error:
        # If rank 0 has an error too, it ends the job before the others repeat it.
        if rank := launcher.rank():
            time.sleep(1)
        print(f"plait: {f'rank {rank}: ' if rank else ''}{error}", file=sys.stderr)
        end_the_job(1)
        sys.exit(1)
