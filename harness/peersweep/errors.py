"""The one table of errors, shared by the sweep and by `explain`."""

from typing import Literal, NamedTuple

ErrorName = Literal[
    "too_many_peers", "illegal_access", "invalid_ordinal", "peer_unsupported", "wrong_data", "stray_context",
    "hang", "crash", "slow", "gpu_lost", "gpu_busy", "out_of_memory", "link_error", "not_ready",
    "driver_mismatch", "device_assert", "other",
]  # fmt: skip


class UsageError(Exception):
    """Bad usage or input. Its one line names the cause, and the exit status is 2."""


class CudaError(Exception):
    """A failed CUDA call, from either library."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class Code(NamedTuple):
    number: int
    before_10_1: int | None  # CUDA 10.1 renumbered the runtime's codes to match the driver's
    runtime: str  # follows "cudaError"
    driver: str | None  # follows "CUDA_ERROR_"
    message: str
    error: ErrorName


# fmt: off
CODES = {code.number: code for code in [
    Code(2, 2, "MemoryAllocation", "OUT_OF_MEMORY", "out of memory", "out_of_memory"),
    Code(35, 35, "InsufficientDriver", None,
         "CUDA driver version is insufficient for CUDA runtime version", "driver_mismatch"),
    Code(46, 46, "DevicesUnavailable", "DEVICE_UNAVAILABLE", "busy or unavailable", "gpu_busy"),
    Code(100, 38, "NoDevice", "NO_DEVICE", "no CUDA-capable device is detected", "gpu_lost"),
    Code(101, 10, "InvalidDevice", "INVALID_DEVICE", "invalid device ordinal", "invalid_ordinal"),
    Code(209, 48, "NoKernelImageForDevice", "NO_BINARY_FOR_GPU",
         "no kernel image is available for execution on the device", "driver_mismatch"),
    Code(214, 39, "ECCUncorrectable", "ECC_UNCORRECTABLE",
         "uncorrectable ECC error encountered", "wrong_data"),
    Code(217, 64, "PeerAccessUnsupported", "PEER_ACCESS_UNSUPPORTED",
         "peer access is not supported between these two devices", "peer_unsupported"),
    Code(220, 80, "NvlinkUncorrectable", "NVLINK_UNCORRECTABLE",
         "uncorrectable NVLink error detected during the execution", "link_error"),
    Code(222, None, "UnsupportedPtxVersion", "UNSUPPORTED_PTX_VERSION",
         "the provided PTX was compiled with an unsupported toolchain", "driver_mismatch"),
    Code(226, None, "Contained", "CONTAINED",
         "Invalid access of peer GPU memory over nvlink or a hardware error", "illegal_access"),
    Code(700, 77, "IllegalAddress", "ILLEGAL_ADDRESS",
         "an illegal memory access was encountered", "illegal_access"),
    Code(702, 6, "LaunchTimeout", "LAUNCH_TIMEOUT", "the launch timed out and was terminated", "hang"),
    Code(710, 59, "Assert", "ASSERT", "device-side assert triggered", "device_assert"),
    Code(711, 60, "TooManyPeers", "TOO_MANY_PEERS", "peer mapping resources exhausted", "too_many_peers"),
    Code(716, 74, "MisalignedAddress", "MISALIGNED_ADDRESS", "misaligned address", "illegal_access"),
    Code(719, 4, "LaunchFailure", "LAUNCH_FAILED", "unspecified launch failure", "crash"),
    Code(802, None, "SystemNotReady", "SYSTEM_NOT_READY", "system not yet initialized", "not_ready"),
    Code(803, None, "SystemDriverMismatch", "SYSTEM_DRIVER_MISMATCH",
         "system has unsupported display driver / cuda driver combination", "driver_mismatch"),
    Code(804, None, "CompatNotSupportedOnDevice", "COMPAT_NOT_SUPPORTED_ON_DEVICE",
         "forward compatibility was attempted on non supported HW", "driver_mismatch"),
]}
# fmt: on


def name_of(code: int) -> ErrorName:
    return CODES[code].error if code in CODES else "other"
