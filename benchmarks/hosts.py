"""Network namespaces as the hosts of a job. They reach each other, and nothing else.

Making them takes root, and the programs `ip` and `tc`.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
# It stands in for ssh, which mpiexec calls with options, a host and the words of a command.
_REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec {prefix}-"$host" unshare --uts sh -c "hostname $host; exec $*"
"""
# The hosts share a kernel, so MPI would find memory to share unless it is told to use TCP.
OVER_TCP = {"UCX_TLS": "tcp,self"}


def can_make_hosts() -> bool:
    return sys.platform == "linux" and os.geteuid() == 0 and bool(shutil.which("ip"))


def _run(line: str) -> None:
    subprocess.run(shlex.split(line), check=True)


def processes_in(space: str) -> list[int]:
    listed = subprocess.run(["ip", "netns", "pids", space], capture_output=True).stdout
    return list(map(int, listed.split()))


class Hosts:
    """Each of host0, host1 and so on has one link to a switch, from which jobs are launched."""

    def __init__(self, count: int, folder: str) -> None:
        self.names, self._prefix = (
            [f"host{n}" for n in range(count)],
            f"plait{uuid.uuid4().hex[:6]}",
        )
        self.switch, self._shell = f"{self._prefix}-switch", Path(folder, "remote-shell")
        self.spaces = [f"{self._prefix}-{name}" for name in self.names]
        self._shell.write_text(_REMOTE_SHELL.format(prefix=self._prefix))
        self._shell.chmod(0o755)

    def _connect(self) -> None:
        _run(f"ip netns add {self.switch}")
        _run(f"ip -n {self.switch} link add link0 type bridge")
        self._bring_up(self.switch, 254)
        for n, space in enumerate(self.spaces):
            _run(f"ip netns add {space}")
            _run(f"ip -n {self.switch} link add port{n} type veth peer link0 netns {space}")
            _run(f"ip -n {self.switch} link set port{n} master link0 up")
            self._bring_up(space, n + 1)

    def _bring_up(self, space: str, number: int) -> None:
        _run(f"ip -n {space} link set link0 addrgenmode none")
        _run(f"ip -n {space} address add 192.0.2.{number}/24 dev link0")
        for link in "lo", "link0":
            _run(f"ip -n {space} link set {link} up")
        # Linux's usual algorithm, whatever this machine's is. BBR's timers take much more of a
        # core.
        _run(f"ip -n {space} route replace 192.0.2.0/24 dev link0 congctl cubic")

    def _remove(self) -> None:
        for space in self.switch, *self.spaces:
            for process in processes_in(space):
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)

    def set_link(self, n: int, *, is_up: bool) -> None:
        """It is done inside the switch, so the host notices nothing but silence."""
        _run(f"ip -n {self.switch} link set port{n} {'master link0' if is_up else 'nomaster'}")

    def command(self, *arguments: object) -> list[str]:
        """Runs Python with these arguments, as one rank of one thread on each host."""
        words = ["ip", "netns", "exec", self.switch, MPIEXEC, "-localhost", "192.0.2.254"]
        words += ["-launcher", "ssh", "-launcher-exec", self._shell]
        words += ["-hosts", ",".join(self.names), "-ppn", 1, "-n", len(self.names)]
        for setting in (OVER_TCP | {"PLAIT_THREADS": 1}).items():
            words += ["-genv", *setting]
        return list(map(str, [*words, sys.executable, *arguments]))


def limit(spaces: Sequence[str], bits: int) -> None:
    """Slows what the hosts with these namespaces send, to so many bits a second."""
    for space in spaces:
        _run(f"tc -n {space} qdisc replace dev link0 root tbf rate {bits} burst 128kb latency 20ms")


@contextmanager
def hosts(count: int) -> Iterator[Hosts]:
    with tempfile.TemporaryDirectory() as folder:
        made = Hosts(count, folder)
        try:
            made._connect()
            yield made
        finally:
            made._remove()
