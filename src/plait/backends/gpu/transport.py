"""Transfers between the GPUs of several ranks: NCCL, or under the interpreter gloo.

Every rank of a group takes part in each transfer, so each is one all-to-all with uneven pieces.
It runs on the GPU's second stream, beside the kernels that follow its start. The host waits for its
end, so that no stream of Plait's ever waits for a rank that has stalled.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from plait.backends.gpu import discovery
from plait.backends.gpu.device import Gpu
from plait.core.device_array import DeviceArray
from plait.core.errors import CommError, DeviceError
from plait.ops.ranks.transfer import Transport

Messages: TypeAlias = Sequence[tuple[int, DeviceArray]]

_JOINING = "joining the GPUs"
_LONGEST_NAME = 256
_SECONDS_BETWEEN_LOOKS = 0.2
_links: dict[tuple[Gpu, Transport], _Link] = {}
_environment = threading.Lock()


@contextmanager
def _communicating(who: str, group: Transport) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        group.fail(group.failure or f"{who}: the transfer between GPUs failed: {cause}")


def _gathered(group: Transport, text: str) -> list[str]:
    own = np.frombuffer(text.encode().ljust(_LONGEST_NAME), np.uint8)
    return [row.tobytes().decode().rstrip() for row in group.all_gather(_JOINING, own)]


def _refuse_a_shared_gpu(gpu: Gpu, group: Transport) -> None:
    """NCCL refuses two ranks on one GPU too, unless NCCL_HOSTID puts them on different hosts."""
    uuid = discovery.uuids().get(gpu.name)
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    own = f"{uuid} {hashlib.sha256(os.fsencode(host)).hexdigest()}" if uuid else ""
    for rank, place in enumerate(every := _gathered(group, own)):
        if place and (first := every.index(place)) != rank:
            raise DeviceError(
                f"cuda: ranks {first} and {rank} of a group are both on the GPU "
                f"{place.split()[0]}, and each needs its own; start at most one rank for each GPU, "
                "check CUDA_VISIBLE_DEVICES, and name the device 'cuda' after making the Mesh"
            )


def _store(distributed: Any, group: Transport) -> Callable[..., Any]:
    """Makes the opener of the store where ranks meet. Rank 0 serves it, on loopback if it can."""
    hosts = _gathered(group, socket.gethostname())
    is_local = len(set(hosts)) == 1
    host, serving, port = "127.0.0.1" if is_local else hosts[0], {}, 0
    if not group.rank:
        listener = socket.create_server((host if is_local else "", 0))
        port = listener.getsockname()[1]
        serving = {"is_master": True, "master_listen_fd": listener.detach()}
    port = int(_gathered(group, str(port))[0])
    return partial(distributed.TCPStore, host, port, wait_for_workers=False, **serving)


def _without_a_watchdog(make: Callable[..., Any], *arguments: Any) -> Any:
    """PyTorch's watchdog answers a failure by killing the process. Only this variable keeps a
    process group from starting one, and it is read only while the group is made."""
    name = "TORCH_NCCL_BLOCKING_WAIT"
    with _environment:
        before, os.environ[name] = os.environ.get(name), "1"
        try:
            return make(*arguments)
        finally:
            os.environ.pop(name) if before is None else os.environ.update({name: before})


class _Link:
    """A process group of our own, so that the program's use of torch.distributed is untouched.

    It has a thread for what may block for ever: connecting, and aborting once the job has failed.
    An abort can wait for the kernels of other links, so all links must abort at the same time.
    """

    def __init__(self, gpu: Gpu, group: Transport) -> None:
        distributed = gpu.torch.distributed
        name = "ProcessGroupGloo" if gpu.chip.is_interpreted else "ProcessGroupNCCL"
        if not hasattr(distributed, name):
            raise CommError(f"this build of PyTorch has no {name}, which several GPUs need")
        _refuse_a_shared_gpu(gpu, group)
        make = getattr(distributed, name)
        if not gpu.chip.is_interpreted:
            make = partial(_without_a_watchdog, make)
        self._gpu, self._group = gpu, group
        self._backend: Any = None
        self._greeting: Any = None
        self._started: dict[Any, tuple[str, float]] = {}
        with _communicating(_JOINING, group):
            serve = partial(self._serve, make, _store(distributed, group))
            threading.Thread(target=serve, name="plait-link", daemon=True).start()
            self._await(_JOINING, lambda: self._greeting is not None)
            self.finish(_JOINING, self._greeting)
        atexit.register(self._close)

    def start(
        self, who: str, arriving: Any, leaving: Any, incoming: list[int], outgoing: list[int]
    ) -> Any:
        options = self._gpu.torch.distributed.distributed_c10d.AllToAllOptions()
        options.asyncOp = True  # On a stream of NCCL's own.
        work = self._backend.alltoall_base(arriving, leaving, incoming, outgoing, options)
        self._started[work] = who, time.monotonic()
        return work

    def finish(self, who: str, work: Any) -> None:
        self._await(who, work.is_completed)
        work.wait()  # Work that failed counts as completed too, and raises here.
        del self._started[work]

    def _await(self, who: str, is_done: Callable[[], bool]) -> None:
        group = self._group
        group.poll(who, lambda: bool(group.failure) or is_done())
        if group.failure:  # Aborted work looks like finished work.
            raise CommError(group.failure)

    def _serve(self, make: Callable[..., Any], store: Callable[..., Any]) -> None:
        with suppress(CommError), _communicating(_JOINING, self._group):
            self._connect(make, store)
            self._watch()
        if self._backend is not None:
            with suppress(RuntimeError):  # The failure has been reported.
                self._backend.abort()

    def _connect(self, make: Callable[..., Any], store: Callable[..., Any]) -> None:
        """NCCL blocks the host in the first message to each rank, so all of those go now."""
        gpu, group, ones = self._gpu, self._group, [1] * self._group.size
        patience = timedelta(seconds=2 * group.timeout)  # Our own timeout comes first.
        with gpu.selected():
            self._backend = make(store(timeout=patience), group.rank, group.size, patience)
            arriving, leaving = (
                gpu.torch.empty(group.size, dtype=gpu.torch.uint8, device=gpu.place)
                for _ in range(2)
            )
            self._greeting = self.start(_JOINING, arriving, leaving, ones, ones)

    def _watch(self) -> None:
        """The caller may never reach its wait, since loading a kernel can wait for the GPU."""
        group = self._group
        while not group.failure:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            for work, (who, began) in self._started.copy().items():
                if time.monotonic() - began > group.timeout and not work.is_completed():
                    group.give_up(who)

    def _close(self) -> None:
        if not self._group.failure:  # It could wait for a rank that has stalled.
            self._backend.shutdown()


class DeviceTransfer:
    """One exchange of dense arrays among a group's GPUs. It starts when it is made."""

    def __init__(
        self, gpu: Gpu, group: Transport, title: str, sends: Messages, receives: Messages
    ) -> None:
        sends, receives = (sorted(own, key=lambda message: message[0]) for own in (sends, receives))
        self._gpu, self._group, self._title = gpu, group, title
        self._rooms = [room.region.bytes() for _, room in receives]
        outgoing, incoming = (
            [sum(x.nbytes for rank, x in own if rank == peer) for peer in range(group.size)]
            for own in (sends, receives)
        )
        if (gpu, group) not in _links:
            _links[gpu, group] = _Link(gpu, group)
        self._link, torch = _links[gpu, group], gpu.torch
        group.pending.add(self)  # After a failure, that also keeps its memory from being reused.
        gpu.transferring.wait_stream(gpu.computing)
        with _communicating(title, group), gpu.streams.stream(gpu.transferring):
            self._arriving = torch.empty(sum(incoming), dtype=torch.uint8, device=gpu.place)
            self._leaving = torch.cat([self._arriving[:0], *(x.region.bytes() for _, x in sends)])
            self._work = self._link.start(title, self._arriving, self._leaving, incoming, outgoing)

    def wait(self) -> None:
        """Blocks the host until the data has arrived. Queued kernels go on meanwhile."""
        if self._work is None:
            return
        gpu = self._gpu
        with _communicating(self._title, self._group), gpu.streams.stream(gpu.transferring):
            self._link.finish(self._title, self._work)
            pieces = self._arriving.split([len(room) for room in self._rooms])
            for room, piece in zip(self._rooms, pieces, strict=True):
                room.copy_(piece, non_blocking=True)
        gpu.computing.wait_stream(gpu.transferring)
        self._work = self._arriving = self._leaving = None
        self._group.pending.discard(self)
