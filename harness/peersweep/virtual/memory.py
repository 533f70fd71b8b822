"""Device memory: pages of one anonymous file per process, so that another process can map them by handle."""

import ctypes
import mmap
import os
import struct
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peersweep.virtual.hardware import MIB, Gpu
from peersweep.virtual.status import Code, Refused

FIRST_ADDRESS = 0x7000_0000_0000
ALIGNMENT = 2 * MIB
HANDLE = struct.Struct("6q16x")  # pid, descriptor, inode, offset, size, GPU: a CUipcMemHandle's 64 bytes

# Python's mmap objects each hold a descriptor open, and a process may have only about a thousand.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@dataclass(eq=False)
class Block:
    """An allocation, or a mapping of another process's."""

    address: int
    size: int
    host: int  # where its bytes are in this process
    offset: int  # and in the file
    gpu: Gpu  # whose memory it is
    context: Gpu  # where it was allocated or opened
    imported: bool


class Span(NamedTuple):
    block: Block
    bytes: NDArray[np.uint8]  # valid for as long as the block is referred to


class AddressSpace:
    """Addresses are never reused and blocks never touch, so a stale or stray pointer always faults."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self._file = os.memfd_create("virtual GPU memory")
        self._file_size = 0
        self._next_address = FIRST_ADDRESS

    def allocate(self, gpu: Gpu, size: int) -> Block:
        offset = self._file_size
        self._file_size += _round_up(size, mmap.PAGESIZE)
        os.ftruncate(self._file, self._file_size)
        return self._map(self._file, offset, size, gpu, gpu, imported=False)

    def remove(self, block: Block) -> None:
        del self.blocks[block.address]
        if not block.imported:
            _libc.madvise(block.host, block.size, mmap.MADV_REMOVE)

    def span(self, address: int, size: int) -> Span:
        for block in self.blocks.values():
            if block.address <= address and address + size <= block.address + block.size:
                array = (ctypes.c_uint8 * size).from_address(block.host + address - block.address)
                return Span(block, np.frombuffer(memoryview(array), np.uint8))
        raise Refused(Code.INVALID_VALUE)

    def starting_at(self, address: int, *, imported: bool) -> Block:
        block = self.blocks.get(address)
        if block is None or block.imported != imported:
            raise Refused(Code.INVALID_VALUE)
        return block

    def export(self, block: Block) -> bytes:
        inode = os.fstat(self._file).st_ino
        return HANDLE.pack(os.getpid(), self._file, inode, block.offset, block.size, block.gpu.index)

    def open(self, handle: bytes, context: Gpu, gpus: list[Gpu]) -> Block:
        pid, descriptor, inode, offset, size, index = HANDLE.unpack(handle)
        if pid == os.getpid():
            raise Refused(Code.INVALID_CONTEXT)
        path = Path(f"/proc/{pid}/fd/{descriptor}")
        try:
            if path.stat().st_ino != inode:
                raise Refused(Code.INVALID_HANDLE)  # the pid has gone to another process
            file = os.open(path, os.O_RDWR)
        except FileNotFoundError:
            raise Refused(Code.INVALID_HANDLE) from None
        try:
            return self._map(file, offset, size, gpus[index], context, imported=True)
        finally:
            os.close(file)

    def _map(self, file: int, offset: int, size: int, gpu: Gpu, context: Gpu, *, imported: bool) -> Block:
        host = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, offset)
        if host == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        block = Block(self._next_address, size, host, offset, gpu, context, imported)
        weakref.finalize(block, _libc.munmap, host, size)  # not at `remove`: queued work may still hold it
        self.blocks[block.address] = block
        self._next_address += _round_up(size, ALIGNMENT) + ALIGNMENT
        return block


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
