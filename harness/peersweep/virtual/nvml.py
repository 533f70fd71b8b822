"""NVML, under pynvml. That calls its library through ctypes, so an object with the C names will do."""

import ctypes
import time
from typing import Any

import pynvml

from peersweep.virtual import ledger
from peersweep.virtual.hardware import Gpu, bus_id, cuda_version
from peersweep.virtual.status import Refused, abort, hang, not_modelled

Out = Any  # a ctypes object for a result, or an array of them

LEVELS = {"PIX": 10, "PXB": 20, "PHB": 30, "NODE": 40, "SYS": 50}
NVLINK_VERSIONS = {20: 1, 25: 4, 50: 7}  # GB/s a link: nvmlNvlinkVersion_t for 1.0, 3.0 and 5.0
XID_PAGE_FAULT = 31
FIRST_FOREIGN_PID = 1 << 22  # beyond any real one
SWITCH_BUS_ID = "ffffffff:ff:ff.0"  # NVML gives no address for an NVSwitch that it cannot see


class Nvml:
    """Results go into the arguments. A GPU's handle is its index plus one."""

    def __init__(self) -> None:
        self._event_sets: list[dict[int, int]] = []  # for each registered GPU, how many Xids are old news

    def _gpu(self, handle: Any) -> Gpu:
        return ledger.attach().gpus[_number(handle) - 1]

    def nvmlInitWithFlags(self, flags: int) -> None:
        state = ledger.attach().machine.nvml
        if state == "missing":
            raise Refused(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        if state == "hangs":
            hang()

    def nvmlShutdown(self) -> None:
        """There is nothing to give back."""

    def nvmlSystemGetDriverVersion(self, version: Out, size: Any) -> None:
        version.value = ledger.attach().machine.driver.encode()

    def nvmlSystemGetCudaDriverVersion_v2(self, version: Out) -> None:
        version.value = cuda_version(ledger.attach().machine)

    def nvmlDeviceGetCount_v2(self, count: Out) -> None:
        count.value = len(ledger.attach().gpus)

    def nvmlDeviceGetHandleByIndex_v2(self, index: Any, handle: Out) -> None:
        gpus = ledger.attach().gpus
        if index.value >= len(gpus):
            raise Refused(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        if gpus[index.value].lost:
            raise Refused(pynvml.NVML_ERROR_GPU_IS_LOST)
        _point(handle, index.value + 1)

    # One GPU

    def nvmlDeviceGetUUID(self, handle: Any, uuid: Out, size: Any) -> None:
        uuid.value = f"GPU-{self._gpu(handle).uuid}".encode()

    def nvmlDeviceGetName(self, handle: Any, name: Out, size: Any) -> None:
        name.value = self._gpu(handle).name.encode()

    def nvmlDeviceGetPciInfo_v3(self, handle: Any, info: Out) -> None:
        _describe_pci(info, bus_id(self._gpu(handle).index))

    def nvmlDeviceGetMemoryInfo(self, handle: Any, memory: Out) -> None:
        gpu = self._gpu(handle)
        memory.total, memory.free = gpu.memory, ledger.attach().free_memory(gpu)
        memory.used = memory.total - memory.free

    def nvmlDeviceGetCudaComputeCapability(self, handle: Any, major: Out, minor: Out) -> None:
        major.value, minor.value = self._gpu(handle).compute_capability

    def nvmlDeviceGetComputeMode(self, handle: Any, mode: Out) -> None:
        mode.value = self._gpu(handle).compute_mode

    def nvmlDeviceGetMigMode(self, handle: Any, current: Out, pending: Out) -> None:
        gpu = self._gpu(handle)
        if gpu.compute_capability < (8, 0) and not gpu.own.mig:
            raise Refused(pynvml.NVML_ERROR_NOT_SUPPORTED)
        current.value = pending.value = gpu.own.mig

    def nvmlDeviceGetMaxPcieLinkGeneration(self, handle: Any, generation: Out) -> None:
        generation.value = self._gpu(handle).machine.pcie_generation

    def nvmlDeviceGetMaxPcieLinkWidth(self, handle: Any, width: Out) -> None:
        width.value = self._gpu(handle).machine.pcie_width

    def nvmlDeviceGetCurrPcieLinkWidth(self, handle: Any, width: Out) -> None:
        width.value = self._gpu(handle).pcie_width

    def nvmlDeviceGetTotalEccErrors(self, handle: Any, kind: Any, counter: Any, count: Out) -> None:
        own = self._gpu(handle).own
        corrected = kind.value == pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
        count.value = own.ecc_corrected if corrected else own.ecc_uncorrected

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle: Any, count: Out, processes: Out) -> None:
        gpu = self._gpu(handle)
        foreign = {FIRST_FOREIGN_PID + i: 0 for i in range(gpu.own.compute_programs)}
        _list_processes(foreign | ledger.attach().processes(gpu), count, processes)

    def nvmlDeviceGetGraphicsRunningProcesses_v3(self, handle: Any, count: Out, processes: Out) -> None:
        programs = self._gpu(handle).own.graphics_programs
        _list_processes({2 * FIRST_FOREIGN_PID + i: 0 for i in range(programs)}, count, processes)

    # Links

    def nvmlDeviceGetTopologyCommonAncestor(self, handle: Any, peer: Any, level: Out) -> None:
        machine, a, b = ledger.attach().machine, self._gpu(handle).index, self._gpu(peer).index
        # An NV# label hides the PCIe path, as it does in nvidia-smi's table.
        level.value = 0 if a == b else LEVELS.get(machine.link(a, b), LEVELS["NODE"])

    def nvmlDeviceGetP2PStatus(self, handle: Any, peer: Any, capability: int, status: Out) -> None:
        machine, a, b = ledger.attach().machine, self._gpu(handle).index, self._gpu(peer).index
        if capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK and not machine.link(a, b).startswith("NV"):
            status.value = pynvml.NVML_P2P_STATUS_NOT_SUPPORTED
        elif a == b or machine.can_peer(a, b):
            status.value = pynvml.NVML_P2P_STATUS_OK
        else:
            status.value = pynvml.NVML_P2P_STATUS_IOH_TOPOLOGY_NOT_SUPPORTED

    def _far_end(self, handle: Any, link: int) -> int | None:
        ends = self._gpu(handle).nvlinks
        if not ends:
            raise Refused(pynvml.NVML_ERROR_NOT_SUPPORTED)
        if not 0 <= link < len(ends):
            raise Refused(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return ends[link]

    def nvmlDeviceGetNvLinkState(self, handle: Any, link: int, active: Out) -> None:
        self._far_end(handle, link)
        active.value = link < len(self._gpu(handle).active_nvlinks)

    def nvmlDeviceGetNvLinkVersion(self, handle: Any, link: int, version: Out) -> None:
        self._far_end(handle, link)
        gbps = ledger.attach().machine.nvlink_gbps
        version.value = NVLINK_VERSIONS[min(NVLINK_VERSIONS, key=lambda nominal: abs(nominal - gbps))]

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, handle: Any, link: int, kind: Out) -> None:
        switch = self._far_end(handle, link) is None
        kind.value = pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH if switch else pynvml.NVML_NVLINK_DEVICE_TYPE_GPU

    def nvmlDeviceGetNvLinkRemotePciInfo_v2(self, handle: Any, link: int, info: Out) -> None:
        end = self._far_end(handle, link)
        _describe_pci(info, SWITCH_BUS_ID if end is None else bus_id(end))

    # Xid events

    def nvmlEventSetCreate(self, events: Out) -> None:
        self._event_sets.append({})
        _point(events, len(self._event_sets))

    def nvmlEventSetFree(self, events: Any) -> None:
        self._event_sets[_number(events) - 1].clear()

    def nvmlDeviceRegisterEvents(self, handle: Any, types: Any, events: Any) -> None:
        if types.value & pynvml.nvmlEventTypeXidCriticalError:
            index = self._gpu(handle).index
            self._event_sets[_number(events) - 1][index] = ledger.attach().xid_counts()[index]

    def nvmlEventSetWait_v2(self, events: Any, event: Out, milliseconds: Any) -> None:
        seen = self._event_sets[_number(events) - 1]
        deadline = time.monotonic() + milliseconds.value / 1e3
        while True:
            counts = ledger.attach().xid_counts()
            for index in seen:
                if counts[index] > seen[index]:
                    seen[index] += 1
                    _point(event.device, index + 1)
                    event.eventType, event.eventData = pynvml.nvmlEventTypeXidCriticalError, XID_PAGE_FAULT
                    return
            if time.monotonic() >= deadline:
                raise Refused(pynvml.NVML_ERROR_TIMEOUT)
            time.sleep(0.005)


def _number(handle: Any) -> int:
    return ctypes.c_size_t.from_buffer(handle).value


def _point(handle: Any, number: int) -> None:
    ctypes.c_size_t.from_buffer(handle).value = number


def _describe_pci(info: Any, address: str) -> None:
    info.domain, info.bus, info.device = (int(part, 16) for part in address.removesuffix(".0").split(":"))
    info.busId = f"{info.domain:08X}:{info.bus:02X}:{info.device:02X}.0".encode()
    info.busIdLegacy = info.busId[4:]


def _list_processes(memory_by_pid: dict[int, int], count: Any, processes: Any) -> None:
    room, count.value = count.value, len(memory_by_pid)
    if room < len(memory_by_pid):
        raise Refused(pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
    for i, (pid, memory) in enumerate(memory_by_pid.items()):
        processes[i].pid, processes[i].usedGpuMemory = pid, memory


class Library:
    """Gives `Nvml` the manners of a ctypes library."""

    def __init__(self) -> None:
        self._nvml = Nvml()

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> int:
            try:
                # byref(x) keeps x as _obj.
                getattr(self._nvml, name, not_modelled)(*(getattr(a, "_obj", a) for a in arguments))
            except Refused as refusal:
                return refusal.code
            except BaseException as error:
                abort(name, error)
            return 0

        return call


def install() -> None:
    pynvml.nvmlLib = Library()
