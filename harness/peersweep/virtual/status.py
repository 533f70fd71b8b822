"""The two ways in which a call into the virtual driver fails: as CUDA's would, or by a bug of ours."""

import os
import sys
import threading
import traceback
from enum import IntEnum
from typing import NoReturn


class Code(IntEnum):
    """The runtime and the driver have shared these numbers since CUDA 10.1."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INSUFFICIENT_DRIVER = 35
    DEVICE_UNAVAILABLE = 46
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    PEER_ACCESS_UNSUPPORTED = 217
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    PEER_ACCESS_ALREADY_ENABLED = 704
    PEER_ACCESS_NOT_ENABLED = 705
    TOO_MANY_PEERS = 711


class Refused(Exception):
    """The call fails as it would on hardware, with this status of its own library."""

    def __init__(self, code: int) -> None:
        self.code = int(code)


def abort(entry_point: str, error: BaseException) -> NoReturn:
    """End the process: whatever we returned instead would be taken for the machine's own answer."""
    try:
        traceback.print_exception(error)
        print(f"virtual driver: {entry_point}: {error!r}", file=sys.stderr, flush=True)
    finally:
        os._exit(os.EX_SOFTWARE)


def not_modelled(*_: object) -> NoReturn:
    raise NotImplementedError("not modelled")


def hang() -> NoReturn:
    while True:
        threading.Event().wait()
