"""Runs a cubin's kernels on the CPU, from the PTX that line info embeds in it."""

import ctypes
import hashlib
import os
import struct
import subprocess
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import platformdirs
from filelock import FileLock

from peersweep.virtual import ptx_to_c

_RUNTIME = Path(__file__).with_name("ptx_runtime.h").read_text()
_CC = ("cc", "-O1", "-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", "-w", "-x", "c")
_TRANSLATOR = repr((_CC, os.uname().machine, _RUNTIME, Path(ptx_to_c.__file__).read_text())).encode()


class Damage(IntEnum):
    NONE = 0
    ZEROS = 1
    BITFLIP = 2  # one bit of a few words, and at least one word in every launch


class Region(ctypes.Structure):
    """Device memory that a kernel may touch, and the host memory behind it. A run adds to the counters."""

    _fields_ = (
        ("address", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
        ("host", ctypes.c_void_p),
        ("on_read", ctypes.c_int),
        ("on_write", ctypes.c_int),
        ("bytes_read", ctypes.c_uint64),
        ("bytes_written", ctypes.c_uint64),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("parameters", ctypes.c_char_p),
        ("regions", ctypes.c_void_p),
        ("region_count", ctypes.c_uint64),
        ("bad_address", ctypes.c_uint64),
    )


class BadAccess(Exception):
    """A thread touched an address outside every region (code 700) or a misaligned one (716)."""

    def __init__(self, code: int, address: int) -> None:
        super().__init__(code, address)
        self.code = code
        self.address = address

    def __str__(self) -> str:
        return f"error {self.code} at address {self.address:#x}"


@dataclass(frozen=True)
class Kernel:
    parameter_sizes: list[int]
    _run: Callable[[object], int]

    def run(
        self,
        grid: tuple[int, int, int],
        block: tuple[int, int, int],
        parameters: list[bytes],
        regions: Sequence[Region],
    ) -> None:
        """Run every thread, one after another, stopping at the first bad access."""
        if list(map(len, parameters)) != self.parameter_sizes:
            raise ValueError(f"the kernel takes parameters of {self.parameter_sizes} bytes")
        if 0 in grid or 0 in block:
            raise ValueError(f"grid {grid} and block {block} hold no thread")
        pointers = array("Q", map(ctypes.addressof, regions))
        launch = _Launch(grid, block, b"".join(parameters), *pointers.buffer_info())
        if code := self._run(ctypes.byref(launch)):
            raise BadAccess(code, launch.bad_address)


def load(image: int) -> dict[str, Kernel]:
    """The kernels of the cubin at this host address, by entry name."""
    return load_ptx(embedded_ptx(image))


def load_ptx(ptx: str) -> dict[str, Kernel]:
    library = ctypes.CDLL(str(_build(ptx)))
    return {
        entry.name: Kernel(list(entry.parameters.values()), library[f"run_{number}"])
        for number, entry in enumerate(ptx_to_c.entries(ptx))
    }


def embedded_ptx(image: int) -> str:
    """CUDA passes an image without its size, so the ELF section table is read in place."""

    def unpack(layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack(layout, ctypes.string_at(image + offset, struct.calcsize(layout)))

    if ctypes.string_at(image, 4) != b"\x7fELF":
        raise ValueError("the virtual driver loads only cubins, and this image is not one")
    table, stride, count, names_index = unpack("<Q10xHHH", 0x28)
    sections = [unpack("<I20xQQ", table + number * stride) for number in range(count)]
    names = image + sections[names_index][1]
    for name, offset, size in sections:
        # The linker appends a number to the name.
        if ctypes.string_at(names + name).startswith(b".nv_debug_ptx_txt"):
            return ctypes.string_at(image + offset, size).replace(b"\0", b"\n").decode()
    raise ValueError("this cubin holds no PTX for the virtual driver to run: compile it with line info")


def _build(ptx: str) -> Path:
    folder = platformdirs.user_cache_path("peersweep") / "ptx"
    library = folder / f"{hashlib.sha256(_TRANSLATOR + ptx.encode()).hexdigest()[:32]}.so"
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):  # workers start together, and all want the same kernels
        if not library.exists():
            partial = library.with_suffix(f".{os.getpid()}.partial")
            source = _RUNTIME + ptx_to_c.translate(ptx)
            result = subprocess.run([*_CC, "-o", partial, "-"], input=source, text=True, capture_output=True)
            if result.returncode:
                raise RuntimeError(f"cc could not compile translated PTX:\n{result.stderr[:2000]}")
            partial.replace(library)
    return library
