"""The runtime API, under CuPy.

CuPy links cudart statically, and cudart talks to the driver through private tables. So the seam is one step
higher: in the Cython module that wraps cudart, whose functions CuPy's Python code finds as attributes, and
its other Cython modules as capsules. The methods of `Runtime` have that module's names and signatures.
"""

import ctypes
import re
from importlib import import_module
from typing import Any

from peersweep.virtual import ledger, libcuda, shim
from peersweep.virtual.driver import Driver, Event, initialize
from peersweep.virtual.hardware import cuda_version
from peersweep.virtual.status import Code, Refused, abort, not_modelled

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
NEED_NO_DRIVER = {"check_status", "_getCUDAMajorVersion", "runtimeGetVersion"}
WITHOUT_CAPSULE = ("deviceDisablePeerAccess", "ipcGetMemHandle", "ipcOpenMemHandle", "ipcCloseMemHandle")

# By return type: how the C stub converts a result, and what Cython takes to mean that an exception is set.
RETURNS = {
    "int": "int, PyLong_AsLong, -1",
    "intptr_t": "long, PyLong_AsLong, 0",
    "float": "float, PyFloat_AsDouble, 0",
    "PyObject *": "void *, AS_OBJECT, 0",
}


class Runtime:
    def __init__(self, toolkit_version: int) -> None:
        self._toolkit_version = toolkit_version

    def _cuda(self) -> Driver:
        """The runtime initialises the driver by itself, unless that is of an older major version."""
        if self.driverGetVersion() // 1000 < self._toolkit_version // 1000:
            raise Refused(Code.INSUFFICIENT_DRIVER)
        return initialize()

    def _bound(self) -> Driver:
        """A thread that has chosen no device gets device 0."""
        cuda = self._cuda()
        if not cuda.thread.contexts:
            self.setDevice(0)
        return cuda

    def _ensure_context(self) -> None:
        self._bound()

    def driverGetVersion(self) -> int:
        return cuda_version(ledger.attach().machine)

    def getDeviceCount(self) -> int:
        return len(self._cuda().devices)

    def getDevice(self) -> int:
        cuda = self._cuda()
        return cuda.devices.index(cuda.thread.contexts[-1]) if cuda.thread.contexts else 0

    def setDevice(self, ordinal: int) -> None:
        cuda = self._cuda()
        cuda.make_current(cuda.retain(cuda.device(ordinal)))

    def deviceGetAttribute(self, number: int, ordinal: int) -> int:
        return libcuda.attribute(self._cuda().device(ordinal), number)

    def deviceSynchronize(self) -> None:
        self._bound().synchronize()

    def deviceCanAccessPeer(self, ordinal: int, peer: int) -> int:
        cuda = self._cuda()
        return int(cuda.can_peer(cuda.device(ordinal), cuda.device(peer)))

    def deviceEnablePeerAccess(self, peer: int) -> None:
        cuda = self._bound()
        cuda.enable_peer_access(cuda.retain(cuda.device(peer)))

    def deviceDisablePeerAccess(self, peer: int) -> None:
        cuda = self._bound()
        cuda.disable_peer_access(cuda.device(peer))

    def malloc(self, size: int) -> int:
        return self._bound().allocate(size) if size else 0

    def free(self, address: int) -> None:
        cuda = self._bound()
        if address:
            cuda.free(address)

    def memset(self, address: int, byte: int, size: int) -> None:
        self._bound().memset(address, byte, size)

    def memcpy(self, target: int, source: int, size: int, kind: int) -> None:
        cuda = self._bound()
        {HOST_TO_DEVICE: cuda.upload, DEVICE_TO_HOST: cuda.download}[kind](target, source, size)

    def memcpyPeerAsync(self, target: int, to: int, source: int, from_: int, size: int, stream: int) -> None:
        libcuda.default_stream(stream)
        cuda = self._bound()
        for ordinal in (to, from_):
            cuda.retain(cuda.device(ordinal))
        cuda.copy(target, source, size)

    def ipcGetMemHandle(self, address: int) -> bytes:
        return self._bound().export_handle(address)

    def ipcOpenMemHandle(self, handle: bytes) -> int:
        return self._bound().open_handle(handle)

    def ipcCloseMemHandle(self, address: int) -> None:
        self._bound().close_handle(address)

    def eventCreate(self) -> int:
        cuda = self._bound()
        return cuda.events.add(Event(cuda.current()))

    def eventDestroy(self, event: int) -> None:
        del self._cuda().events[event]

    def eventRecord(self, event: int, stream: int) -> None:
        libcuda.default_stream(stream)
        cuda = self._bound()
        cuda.record(cuda.events[event])

    def eventSynchronize(self, event: int) -> None:
        cuda = self._cuda()
        cuda.wait_for(cuda.events[event])

    def eventElapsedTime(self, start: int, end: int) -> float:
        cuda = self._cuda()
        return cuda.milliseconds(cuda.events[start], cuda.events[end])


def install() -> None:
    try:
        module = import_module("cupy_backends.cuda.api.runtime")
    except ModuleNotFoundError:
        return  # no CuPy to stand under: whoever asks for it is told how to install it
    runtime = Runtime(module.runtimeGetVersion())
    capsules = module.__pyx_capi__
    signatures = {
        name: _signature(capsule) for name, capsule in capsules.items() if name not in NEED_NO_DRIVER
    }
    functions = {name: signature for name, signature in signatures.items() if signature}
    # One that returns any other type is not modelled, and so never returns.
    lines = [
        f"CYTHON({name}, {RETURNS.get(returns, RETURNS['int'])})"
        for name, (returns, _) in sorted(functions.items())
    ]
    stubs = shim.build("libcupy_runtime.so", lines)

    for name in (*functions, *WITHOUT_CAPSULE):
        setattr(module, name, _guarded(name, getattr(runtime, name, not_modelled), module.CUDARuntimeError))
    for name, (_, parameters) in functions.items():
        target = _from_words(getattr(module, name), parameters)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(target))
        ctypes.c_void_p.in_dll(stubs, f"cython_{name}_target").value = id(target)
        ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsules[name]), stubs[f"cython_{name}"])


def _signature(capsule: Any) -> tuple[str, list[str]] | None:
    """A capsule's name is its C type, such as "int (int, int __pyx_skip_dispatch)". None for a variable."""
    if not (match := re.search(r'"(.+?) ?\((.*)\)"', repr(capsule))):
        return None
    return match[1], [type_ for type_ in match[2].split(", ") if "__pyx_" not in type_ and type_ != "void"]


def _from_words(function: shim.Function, parameters: list[str]) -> shim.Function:
    def call(*words: int) -> Any:
        pairs = zip(parameters, words, strict=False)
        return function(*(ctypes.c_int(word).value if type_ == "int" else word for type_, word in pairs))

    return call


def _guarded(name: str, function: shim.Function, runtime_error: type[Exception]) -> shim.Function:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            with shim.LOCK:
                return function(*arguments, **keywords)
        except Refused as refusal:
            raise runtime_error(refusal.code) from None
        except BaseException as error:
            abort(f"cupy.cuda.runtime.{name}", error)

    return call
