"""The few calls that Plait makes to CUDA's driver, or to HIP: streams, kernels and graphs.

PyTorch's streams come from a small pool, so any of them may be someone else's too. Its graphs are
captured from a stream, which fails in both threads if another thread waits for the device. Streams
of our own, and graphs that are built node by node, have neither fault.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import partial
from typing import Any

import numpy as np

from plait.core.errors import DeviceError

_NON_BLOCKING, _MOST_SHARED_MEMORY = 1, 8
# Triton adds up to this many parameters after a kernel's own, for scratch memory that ours lack.
_HIDDEN_PARAMETERS = 2
_Size = c_uint * 3


class Code:
    """A kernel in a GPU's memory, for as long as this object lives."""

    def __init__(self, function: c_void_p, threads: int, shared_bytes: int) -> None:
        self.function, self.threads, self.shared_bytes = function, threads, shared_bytes


class DriverCall:
    """Code with its arguments, which are integers and addresses."""

    def __init__(self, code: Code, programs: int, arguments: Sequence[int]) -> None:
        self.code, self.programs = code, programs
        self._values = np.array([*arguments, *[0] * _HIDDEN_PARAMETERS], "<i8")
        first = self._values.ctypes.data
        self._addresses = np.arange(first, first + self._values.nbytes, self._values.itemsize)
        self.parameters = c_void_p(self._addresses.ctypes.data)


class _CudaNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", _Size),
        ("block", _Size),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
    )


class _HipNode(ctypes.Structure):
    _fields_ = (
        ("block", _Size),
        ("extra", c_void_p),
        ("function", c_void_p),
        ("grid", _Size),
        ("parameters", c_void_p),
        ("shared_bytes", c_uint),
    )


class Driver:
    """CUDA's driver. Its device must be the calling thread's current one."""

    _prefix = "cu"
    _node: type[ctypes.Structure] = _CudaNode

    def __init__(self, library: Any, number: int) -> None:
        self._library, self._number = library, number

    def _function(self, name: str) -> Any:
        return getattr(self._library, self._prefix + name)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            self._function("GetErrorString")(status, byref(text := c_char_p()))
            cause = text.value.decode() if text.value else f"error {status}"
            raise DeviceError(f"cuda:{self._number}: {self._prefix}{name} failed: {cause}")

    def _made(self, name: str, *arguments: Any) -> c_void_p:
        self._call(name, byref(made := c_void_p()), *arguments)
        return made

    def _free_with(self, owner: object, name: str, handle: c_void_p) -> None:
        weakref.finalize(owner, self._function(name), handle).atexit = False

    def _enter(self) -> None:
        """PyTorch gives a thread its context only at the first call that needs one."""
        self._call("DeviceGet", byref(device := c_int()), self._number)
        self._call("CtxSetCurrent", self._made("DevicePrimaryCtxRetain", device))

    def _allow(self, code: Code) -> None:
        self._call("FuncSetAttribute", code.function, _MOST_SHARED_MEMORY, code.shared_bytes)

    def stream(self) -> int:
        self._enter()
        return self._made("StreamCreate", _NON_BLOCKING).value or 0

    def load(self, binary: bytes, name: str, threads: int, shared_bytes: int) -> Code:
        self._enter()
        module = self._made("ModuleLoadData", binary)
        code = Code(self._made("ModuleGetFunction", module, name.encode()), threads, shared_bytes)
        self._free_with(code, "ModuleUnload", module)
        self._allow(code)
        return code

    def launch(self, call: DriverCall, stream: int) -> None:
        code = call.code
        sizes = call.programs, 1, 1, code.threads, 1, 1, code.shared_bytes
        self._call("LaunchKernel", code.function, *sizes, c_void_p(stream), call.parameters, None)

    def graph(
        self, calls: Sequence[DriverCall | int], after: Sequence[Sequence[int]], stream: int
    ) -> Callable[[], None]:
        """A function that launches all calls at once. Call n waits for those in `after[n]`.

        An integer is an event to record.
        """
        graph, nodes = self._made("GraphCreate", 0), list[c_void_p]()
        try:
            for call, earlier in zip(calls, after, strict=True):
                nodes.append(self._added(graph, call, [nodes[n] for n in earlier]))
            ready = self._made("GraphInstantiateWithFlags", graph, c_ulonglong(0))
        finally:
            self._call("GraphDestroy", graph)
        replay = partial(self._replay, ready, c_void_p(stream), calls)
        self._free_with(replay, "GraphExecDestroy", ready)
        return replay

    def _added(self, graph: c_void_p, call: DriverCall | int, earlier: list[c_void_p]) -> c_void_p:
        edges = (c_void_p * len(earlier))(*earlier) if earlier else None, c_size_t(len(earlier))
        if isinstance(call, int):
            return self._made("GraphAddEventRecordNode", graph, *edges, c_void_p(call))
        node = self._node(
            function=call.code.function,
            grid=(call.programs, 1, 1),
            block=(call.code.threads, 1, 1),
            shared_bytes=call.code.shared_bytes,
            parameters=call.parameters,
        )
        return self._made("GraphAddKernelNode", graph, *edges, byref(node))

    def _replay(self, graph: c_void_p, stream: c_void_p, kept_loaded: object) -> None:
        self._call("GraphLaunch", graph, stream)


class Hip(Driver):
    _prefix, _node = "hip", _HipNode

    def _function(self, name: str) -> Any:
        renamed = {
            "GetErrorString": "DrvGetErrorString",
            "LaunchKernel": "ModuleLaunchKernel",
            "StreamCreate": "StreamCreateWithFlags",
        }
        return super()._function(renamed.get(name, name))

    def _enter(self) -> None:
        pass

    def _allow(self, code: Code) -> None:
        pass


def driver_of(torch: Any, number: int) -> Driver:
    if torch.version.hip:  # Through PyTorch's library, to find the HIP that it has loaded.
        return Hip(ctypes.CDLL(torch._C.__file__), number)  # noqa: SLF001
    return Driver(ctypes.CDLL("libcuda.so.1"), number)
