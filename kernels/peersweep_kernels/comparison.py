"""The record that a compare kernel fills in, and what it says."""

import struct
from dataclasses import dataclass
from typing import Self

from peersweep_kernels.pattern import POISON_WORD, token_of

# Atomics on one address take turns, so the count to which every thread adds is spread over many.
SLOTS = 512

# The record's 64-bit fields. Each of the four at FIRST is the minimum of (offset << 16 | half a word): all
# four settle on the same offset, so the words expected and found there arrive without a lock.
TOKEN, DIFFERING, ZEROS, POISONED, TRAMPLED, FIRST = range(6)
EXAMINED = FIRST + 4

_RECORD = struct.Struct(f"<{EXAMINED + SLOTS}Q")
_UNSET = 2**64 - 1

BLANK_RECORD = _RECORD.pack(POISON_WORD << 32 | POISON_WORD, 0, 0, 0, 0, *[_UNSET] * 4, *[0] * SLOTS)


@dataclass(frozen=True)
class Comparison:
    """A compare that never ran also finds that nothing differs: believe the counts only if `proven`."""

    ran: bool  # something wrote to the record
    proven: bool  # it holds this seed's token, and the threads examined every value
    examined: int
    differing: int
    zeros: int  # of the differing values
    poisoned: int  # of the differing values
    first_offset: int | None  # in words
    expected: int | None  # the raw word at that offset
    found: int | None
    trampled: int  # guard words that no longer hold poison

    @classmethod
    def read(cls, record_bytes: bytes, count: int, seed: int) -> Self:
        fields = _RECORD.unpack(record_bytes)
        examined = sum(fields[EXAMINED:])
        expected_high, expected_low, found_high, found_low = (f & 0xFFFF for f in fields[FIRST:EXAMINED])
        located = fields[DIFFERING] > 0 and fields[FIRST] != _UNSET
        return cls(
            ran=record_bytes != BLANK_RECORD,
            proven=fields[TOKEN] == token_of(seed) and examined == count,
            examined=examined,
            differing=fields[DIFFERING],
            zeros=fields[ZEROS],
            poisoned=fields[POISONED],
            first_offset=fields[FIRST] >> 16 if located else None,
            expected=expected_high << 16 | expected_low if located else None,
            found=found_high << 16 | found_low if located else None,
            trampled=fields[TRAMPLED],
        )
