"""Running a user's code in worker processes. They are forked, so the code need not be picklable.

The pools of the standard library outlive a parent that is killed, and would keep its run locked.
"""

import os
import pickle
import queue
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from plait.core.errors import Error


class Processes:
    """Calling it has an idle worker call `work`. Several threads may do so at once."""

    def __init__(self, work: Callable[..., Any], count: int) -> None:
        self._workers = dict[Connection, int]()
        self._idle = queue.SimpleQueue[Connection]()
        try:
            for _ in range(count):
                self._start(work)
        except OSError as error:
            self.close()
            raise Error(f"fit: cannot start a worker ({error}); pass workers=0") from error

    def _start(self, work: Callable[..., Any]) -> None:
        ours, theirs = Pipe()
        _flush()
        with warnings.catch_warnings():  # Python warns of any threads, and Plait's are idle.
            warnings.simplefilter("ignore", DeprecationWarning)
            if not (process := os.fork()):
                _serve(work, theirs, [ours, *self._workers])
        theirs.close()
        self._workers[ours] = process
        self._idle.put(ours)

    def __call__(self, *arguments: Any) -> Any:
        connection = self._idle.get()
        try:
            connection.send(arguments)
            result, error = connection.recv()
        except (EOFError, OSError):
            raise Error(
                "fit: a worker died while it read or augmented samples, perhaps for want of memory "
                "or in a library's own code; workers=0 does that work in this process"
            ) from None
        finally:
            self._idle.put(connection)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        for process in self._workers.values():
            with suppress(OSError):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)
        self._workers.clear()


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """PyTorch's sums have other bits on several threads."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _serve(work: Callable[..., Any], connection: Connection, others: list[Connection]) -> NoReturn:
    """It ends when the parent's end of the connection closes, however the parent has ended."""
    try:
        for other in others:
            other.close()
        for number in signal.SIGINT, signal.SIGTERM:  # The parent finishes its step, and saves.
            signal.signal(number, signal.SIG_IGN)
        # The threads of these libraries do not survive a fork.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        if opencv := sys.modules.get("cv2"):
            opencv.setNumThreads(0)
        while True:
            arguments = connection.recv()
            answer: tuple[Any, Any]
            try:
                answer = work(*arguments), None
            except Exception as error:
                answer = None, _portable(error)
            _flush()
            connection.send(answer)
    finally:
        os._exit(0)


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = Error(f"{type(error).__name__}: {error}")
    copy.add_note(f"In the worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return copy
