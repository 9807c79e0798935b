"""`plait monitor` and `plait report`."""

import errno
import ipaddress
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from plait.cli.reading import OverwriteOption
from plait.core import options, outputs
from plait.core.errors import DataError, InvalidArgument
from plait.core.extras import require
from plait.core.notices import notify, printable
from plait.monitor import page
from plait.monitor.folders import RunFolders
from plait.monitor.tensorboard import write_event_files

Runs = Annotated[
    list[Path], typer.Argument(metavar="RUN...", help="Run folders, or a folder of them.")
]
_FIRST_PORT, _PORTS = 8765, 50
# After its training, a monitor stays for the page to fetch the end.
_LINGER = 2.5


def _require_the_extra() -> Any:
    require("orjson", "monitor"), require("starlette", "monitor")
    return require("uvicorn", "monitor")


def _listen(host: str, port: int | None) -> socket.socket:
    ports = range(_FIRST_PORT, _FIRST_PORT + _PORTS) if port is None else [port]
    for own in ports:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, own), family=family)
        except (OSError, TypeError, UnicodeError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE or own == ports[-1]:
                raise InvalidArgument(f"monitor: cannot listen on {host}:{own}: {error}") from error
    raise AssertionError


def monitor(
    runs: Runs,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(help="By default the first free from 8765.")] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name to answer to.")
    ] = None,
    alongside: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Serve a live page of runs."""
    uvicorn = _require_the_extra()
    from plait.monitor.server import application

    if port is not None:
        options.integer("monitor", "--port", port, 0, 65535)
    opened, listener = RunFolders(runs), _listen(host, port)
    address, port = listener.getsockname()[:2]
    bound = ipaddress.ip_address(address)
    token = os.environ.get("PLAIT_MONITOR_TOKEN") or secrets.token_urlsafe(18)
    names = [host, *(allow_host or ())]
    app = application(opened, token, names=names, is_public=not bound.is_loopback)
    config = uvicorn.Config(app, log_level="error", lifespan="off", proxy_headers=False)
    server = uvicorn.Server(config)
    shown = socket.gethostname() if bound.is_unspecified else f"[{host}]" if ":" in host else host
    url = f"http://{shown}:{port}/?token={quote(token)}"
    print(f"monitor at {url}", file=sys.stderr if alongside else None, flush=True)
    for path in () if alongside else (own for own in runs if not os.path.lexists(own)):
        notify(f"{path} is not there yet; its runs will show as they start")

    def end_with_the_training() -> None:
        os.read(0, 1)
        time.sleep(_LINGER)
        server.should_exit = True

    if alongside:
        os.nice(5)
        threading.Thread(target=end_with_the_training, daemon=True).start()
    server.run([listener])


@contextmanager
def monitoring(folder: Path) -> Iterator[None]:
    """Runs the monitor in a child process. It ends when its stdin closes, so even after a kill."""
    _require_the_extra()
    # With -P, a random.py in the current folder cannot stand in for the standard library's.
    words = [sys.executable, "-P", "-m", "plait", "monitor", "--alongside", str(folder.absolute())]
    child = subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield
    finally:
        assert child.stdin is not None
        child.stdin.close()
        threading.Thread(target=child.wait, daemon=True).start()


def report(
    runs: Runs,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default report.html in the first RUN.")
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write event files into RUN/tensorboard.")
    ] = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Write what the monitor shows as one HTML file that needs nothing else."""
    opened, path = RunFolders(runs), out or runs[0] / "report.html"
    file = outputs.OutputFile(path, "report", overwrite=overwrite)
    opened.refresh()
    for given in runs:
        if not any(run.folder.is_relative_to(given.resolve()) for run in opened.runs.values()):
            raise DataError(f"{given}: there is no log here; is it a run folder?")
    file.write(page.report(opened).encode(), outputs.html)
    print(f"written to {printable(file.path)}")
    for run in opened.runs.values() if tensorboard else ():
        print(f"event files in {printable(write_event_files(run))}")
