"""Naming a rank that is killed. Open MPI and Slurm do so, but MPICH's launcher gives a process ID.

The launcher kills the other ranks as soon as it learns of the death, so they cannot say it. A shell
beside each rank can: it holds the rank's socket to the launcher open until it has spoken. It is in
the rank's process group, so it dies in silence when the launcher ends a rank.
"""

import os
import socket
import subprocess
from contextlib import suppress
from typing import IO

# In the background it is no child of the rank's, whose program may wait for all its children.
_SCRIPT = 'exec 3<&0; { read -r _ <&3 || printf "%s\\n" "$1" >&2; } &'


class Witness:
    def __init__(self, rank: int) -> None:
        self._pipe: IO[bytes] | None = None
        if "MPI_LOCALRANKID" not in os.environ:  # Only MPICH's launcher sets it.
            return
        message = (
            f"plait: rank {rank} (on {socket.gethostname()}) has died: it was killed, perhaps for "
            "want of memory, or has crashed"
        )
        with suppress(KeyError, OSError, ValueError):
            shell = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "plait-witness", message],
                bufsize=0,
                stdin=subprocess.PIPE,
                pass_fds=[int(os.environ["PMI_FD"])],
            )
            shell.wait()
            self._pipe = shell.stdin

    def dismiss(self) -> None:
        if (pipe := self._pipe) and not pipe.closed:
            with suppress(BrokenPipeError), pipe:  # A signal to the whole group has ended it.
                pipe.write(b"\n")
