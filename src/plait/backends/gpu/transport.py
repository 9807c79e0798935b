"""Transfers between the GPUs of several ranks: NCCL, or under the interpreter gloo.

Every rank of a group takes part in each transfer, so each is one all-to-all with uneven pieces.
It runs on the GPU's second stream, beside the kernels that follow its start.
"""

from __future__ import annotations

import atexit
import socket
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np

from plait.backends.gpu.device import Gpu
from plait.core.device_array import DeviceArray
from plait.core.errors import CommError
from plait.ops.ranks.transfer import Transport

Messages: TypeAlias = Sequence[tuple[int, DeviceArray]]

_LONGEST_NAME = 256
_links: weakref.WeakKeyDictionary[Transport, dict[Gpu, Any]] = weakref.WeakKeyDictionary()


@contextmanager
def _communicating(who: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise CommError(f"{who}: the transfer between GPUs failed: {cause}") from error


def _gathered(group: Transport, text: str) -> list[str]:
    own = np.frombuffer(text.encode().ljust(_LONGEST_NAME), np.uint8)
    return [row.tobytes().decode().rstrip() for row in group._gathered("joining the GPUs", own)]


def _store(distributed: Any, group: Transport, timeout: timedelta) -> Any:
    """Where the ranks meet. The first serves it, on loopback unless they span several hosts."""
    hosts = _gathered(group, socket.gethostname())
    is_local = len(set(hosts)) == 1
    host, serving, port = "127.0.0.1" if is_local else hosts[0], {}, 0
    if not group.rank:
        listener = socket.create_server((host if is_local else "", 0))
        port = listener.getsockname()[1]
        serving = {"is_master": True, "master_listen_fd": listener.detach()}
    port = int(_gathered(group, str(port))[0])
    return distributed.TCPStore(host, port, timeout=timeout, wait_for_workers=False, **serving)


def _link(gpu: Gpu, group: Transport) -> Any:
    """A process group of our own, so that the program's use of torch.distributed is untouched."""
    own = _links.setdefault(group, {})
    if gpu not in own:
        distributed, timeout = gpu.torch.distributed, timedelta(seconds=group._timeout)
        name = "ProcessGroupGloo" if gpu.chip.is_interpreted else "ProcessGroupNCCL"
        if not hasattr(distributed, name):
            raise CommError(f"this build of PyTorch has no {name}, which several GPUs need")
        store = _store(distributed, group, timeout)
        own[gpu] = getattr(distributed, name)(store, group.rank, group.size, timeout)
        atexit.register(own[gpu].shutdown)
    return own[gpu]


class Transfer:
    """Started when it is made. The arrays are dense."""

    def __init__(
        self, gpu: Gpu, group: Transport, title: str, sends: Messages, receives: Messages
    ) -> None:
        sends, receives = (sorted(own, key=lambda message: message[0]) for own in (sends, receives))
        self._gpu, self._title, self._rooms = gpu, title, [room._bytes() for _, room in receives]
        outgoing, incoming = (
            [sum(x.nbytes for rank, x in own if rank == peer) for peer in range(group.size)]
            for own in (sends, receives)
        )
        torch = gpu.torch
        gpu.transferring.wait_stream(gpu.computing)
        with _communicating(title), gpu.streams.stream(gpu.transferring):
            self._arriving = torch.empty(sum(incoming), dtype=torch.uint8, device=gpu.place)
            self._leaving = torch.cat([self._arriving[:0], *(x._bytes() for _, x in sends)])
            options = torch.distributed.distributed_c10d.AllToAllOptions()
            self._work = _link(gpu, group).alltoall_base(
                self._arriving, self._leaving, incoming, outgoing, options
            )

    def wait(self) -> None:
        """Later kernels wait for it; the host does not."""
        if self._work is None:
            return
        gpu = self._gpu
        with _communicating(self._title), gpu.streams.stream(gpu.transferring):
            self._work.wait()
            pieces = self._arriving.split([len(room) for room in self._rooms])
            for room, piece in zip(self._rooms, pieces, strict=True):
                room.copy_(piece, non_blocking=True)
        gpu.computing.wait_stream(gpu.transferring)
        self._work = self._arriving = self._leaving = None
