"""Questions for NVML. They run in a worker, under a deadline, since NVML can hang on a sick machine."""

import ctypes
from collections import Counter
from collections.abc import Callable
from itertools import permutations
from typing import Any, Literal, NamedTuple

import pynvml as nvml

from peersweep.host.sysfs import bus_id
from peersweep.model import Gpu, Link

UNSUPPORTED = (
    nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND, nvml.NVML_ERROR_NO_PERMISSION,
    nvml.NVML_ERROR_INVALID_ARGUMENT,  # how NVML says that a GPU has no NVLink of that number
)  # fmt: skip
LEVELS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
MODES: dict[int, Literal["default", "exclusive", "prohibited"]] = {
    0: "default",
    2: "prohibited",
    3: "exclusive",
}
LANE_GBPS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}  # by PCIe generation, one way
SWITCH = "switch"
P2P_READ = 0  # pynvml's own name for it is a tuple, by a stray comma

_handles: dict[int, Any] = {}
_events: Any = None
_complaints: dict[str, str] = {}


class NvmlError(Exception):
    """pynvml's own errors cannot be sent from one process to another."""


class GpuLost(NvmlError):
    pass


class Survey(NamedTuple):
    driver: str | None
    gpus: list[Gpu]
    links: list[Link]


def ask(query: Callable[..., Any], *args: Any, vital: bool = False) -> Any:
    """Every query goes through here. "Not supported" is None.

    A lost GPU raises, as does any other error in a `vital` query. Elsewhere that is None and a complaint:
    sandboxes refuse some queries with odd errors, and no GPU is the worse for it.
    """
    try:
        return query(*args)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_GPU_IS_LOST or (vital and error.value == nvml.NVML_ERROR_UNKNOWN):
            raise GpuLost(str(error)) from None
        if error.value in UNSUPPORTED:
            return None
        if vital:
            raise NvmlError(f"{query.__name__}: {error}") from None
        _complaints[query.__name__] = f"{query.__name__} ({error})"
        return None


def complaints() -> list[str]:
    return list(_complaints.values())


def survey() -> Survey:
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise NvmlError(str(error)) from None
    gpus, ends = [], {}
    for index in range(ask(nvml.nvmlDeviceGetCount, vital=True)):
        try:
            if handle := ask(nvml.nvmlDeviceGetHandleByIndex, index, vital=True):  # a cgroup may withhold it
                ends[index] = _nvlink_ends(handle)
                gpus.append(_gpu(index, handle, ends[index]))
                _handles[index] = handle
        except GpuLost:
            gpus.append(Gpu(index=index, uuid="", name="unknown", lost=True))
    present = [gpu for gpu in gpus if not gpu.lost]
    links = [_link(a, b, ends) for a, b in permutations(present, 2)]
    return Survey(ask(nvml.nvmlSystemGetDriverVersion), gpus, links)


def usage(index: int) -> dict[str, Any]:
    """The fields of `Gpu` that other programs change."""
    handle = _handles[index]
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    return {
        "memory": memory and memory.total,
        "free_memory": memory and memory.free,
        "compute_programs": len(ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()),
        "graphics_programs": len(ask(nvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or ()),
    }


def pcie_width(index: int) -> int | None:
    width: int | None = ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, _handles[index])
    return width


def watch_xids(index: int) -> None:
    global _events
    if _events := _events or ask(nvml.nvmlEventSetCreate):
        ask(nvml.nvmlDeviceRegisterEvents, _handles[index], nvml.nvmlEventTypeXidCriticalError, _events)


def new_xids() -> list[tuple[int, int]]:
    """The GPU and the code of each Xid since the last call."""
    xids: list[tuple[int, int]] = []
    while _events and len(xids) < 1000:  # a sick GPU logs them without end
        try:
            event = nvml.nvmlEventSetWait_v2(_events, 1)
        except nvml.NVMLError:  # a timeout is how NVML says that there is none
            break
        xids += [
            (index, event.eventData) for index, handle in _handles.items() if _same(handle, event.device)
        ]
    return xids


def _same(first: Any, second: Any) -> bool:
    return ctypes.cast(first, ctypes.c_void_p).value == ctypes.cast(second, ctypes.c_void_p).value


def _gpu(index: int, handle: Any, ends: Counter[str] | None) -> Gpu:
    def ecc(kind: int) -> Any:
        return ask(nvml.nvmlDeviceGetTotalEccErrors, handle, kind, nvml.NVML_VOLATILE_ECC)

    pci = ask(nvml.nvmlDeviceGetPciInfo, handle)
    return Gpu(
        index=index,
        uuid=ask(nvml.nvmlDeviceGetUUID, handle, vital=True) or "",
        name=ask(nvml.nvmlDeviceGetName, handle) or "unknown",
        bus_id=bus_id(pci.busId) if pci else "",
        compute_capability=ask(nvml.nvmlDeviceGetCudaComputeCapability, handle),
        compute_mode=MODES.get(ask(nvml.nvmlDeviceGetComputeMode, handle)),
        mig=bool((ask(nvml.nvmlDeviceGetMigMode, handle) or [0])[0]),
        nvlinks=None if ends is None else ends.total(),
        nvswitch=bool(ends and ends[SWITCH]),
        pcie_generation=ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        pcie_width=ask(nvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        ecc_corrected=ecc(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        ecc_uncorrected=ecc(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
    )


def _nvlink_ends(handle: Any) -> Counter[str] | None:
    """How many active NVLinks lead to each bus id, or to a switch. None for a GPU that has no NVLink."""
    states = [ask(nvml.nvmlDeviceGetNvLinkState, handle, link) for link in range(nvml.NVML_NVLINK_MAX_LINKS)]
    if all(state is None for state in states):
        return None

    def end(link: int) -> str:
        if ask(nvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return SWITCH
        remote = ask(nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
        return bus_id(remote.busId) if remote else "unknown"

    return Counter(end(link) for link, active in enumerate(states) if active)


def _link(a: Gpu, b: Gpu, ends: dict[int, Counter[str] | None]) -> Link:
    first, second = _handles[a.index], _handles[b.index]
    ours, theirs = ends[a.index] or Counter(), ends[b.index] or Counter()
    nvlinks = ours[b.bus_id] or min(ours[SWITCH], theirs[SWITCH])
    if nvlinks:
        version = ask(nvml.nvmlDeviceGetNvLinkVersion, first, 0) or 1
        # Versions 2 to 6 are NVLink 2.0 to 4.0. Some consumer bridges carry only 14 GB/s a link, of which
        # a healthy copy still gets well over a quarter of this.
        max_gbps = nvlinks * (20.0 if version == 1 else 25.0 if version <= 6 else 50.0)
    else:
        max_gbps = min(LANE_GBPS.get(gpu.pcie_generation or 0, 0) * (gpu.pcie_width or 0) for gpu in (a, b))
    return Link(
        pair=(a.index, b.index),
        peer=ask(nvml.nvmlDeviceGetP2PStatus, first, second, P2P_READ) == nvml.NVML_P2P_STATUS_OK,
        level=LEVELS.get(ask(nvml.nvmlDeviceGetTopologyCommonAncestor, first, second), "?"),
        nvlinks=nvlinks,
        max_gbps=round(max_gbps, 1) or None,
    )
