"""Conversion of the `finished_at` values of events to a column of epoch microseconds.

Calling `timestamp()` on each datetime would add a quarter to the decoding time. msgspec encodes the
list as MessagePack ten times faster, and a kernel parses the numbers from that.
"""

from collections.abc import Sequence
from datetime import MAXYEAR, MINYEAR, datetime

import msgspec
import numpy as np

from stream_rater.jit.array_types import ByteArray, IntArray
from stream_rater.jit.decorators import inline_function, kernel

# The first byte of each MessagePack type.
_TIMESTAMP_32, _TIMESTAMP_64, _TIMESTAMP_96, _FLOAT = 0xD6, 0xD7, 0xC7, 0xCB


def build_timestamp_column(timestamps: Sequence[datetime | float]) -> IntArray:
    """Convert `timestamps`, which are datetimes or epoch milliseconds, to epoch microseconds.

    Raises `ValueError` if a datetime has no time zone.

    >>> build_timestamp_column([datetime.fromisoformat("1970-01-01T01:00:02+01:00"), 1.5])
    array([2000000,    1500])
    """
    # A datetime in MINYEAR or MAXYEAR may be out of range in UTC, and msgspec would reject it.
    timestamps = [
        timestamp
        if (isinstance(timestamp, datetime) and MINYEAR < timestamp.year < MAXYEAR)
        or type(timestamp) is float
        else _to_epoch_milliseconds(timestamp)
        for timestamp in timestamps
    ]
    packed = np.frombuffer(msgspec.msgpack.encode(timestamps), np.uint8)
    # The size of a MessagePack array header depends on the length of the array.
    header_bytes = 1 if len(timestamps) < 1 << 4 else 3 if len(timestamps) < 1 << 16 else 5
    microseconds = np.empty(len(timestamps), np.int64)
    _unpack_timestamps(packed, header_bytes, microseconds)
    return microseconds


def _to_epoch_milliseconds(timestamp: datetime | float) -> float:
    return 1000 * timestamp.timestamp() if isinstance(timestamp, datetime) else float(timestamp)


@kernel
def _unpack_timestamps(packed: ByteArray, offset: int, microseconds: IntArray) -> None:
    for index in range(len(microseconds)):
        microseconds[index], offset = _read_timestamp(packed, offset)


@inline_function
def _read_timestamp(packed: ByteArray, offset: int) -> tuple[int, int]:
    """Return the epoch microseconds of the value at `offset`, and the offset of the next value."""
    if packed[offset] == _TIMESTAMP_32:
        return _read_big_endian(packed, offset + 2, 4) * 1_000_000, offset + 6
    if packed[offset] == _TIMESTAMP_64:  # 30 bits of nanoseconds, then the seconds
        whole_seconds = _read_big_endian(packed, offset + 2, 8) & (1 << 34) - 1
        nanoseconds = _read_big_endian(packed, offset + 2, 4) >> 2
        return whole_seconds * 1_000_000 + nanoseconds // 1000, offset + 10
    if packed[offset] == _TIMESTAMP_96:
        nanoseconds = _read_big_endian(packed, offset + 3, 4)
        whole_seconds = _read_big_endian(packed, offset + 7, 8)
        return whole_seconds * 1_000_000 + nanoseconds // 1000, offset + 15
    if packed[offset] == _FLOAT:
        # The result is hashed for game ids and deduplication, so this rounding must not change.
        seconds = np.int64(_read_big_endian(packed, offset + 1, 8)).view(np.float64) / 1000
        return int(np.rint(seconds * 1e6)), offset + 9
    raise ValueError("`finished_at` has no time zone")


@inline_function
def _read_big_endian(packed: ByteArray, start: int, size: int) -> int:
    number = 0
    for offset in range(start, start + size):
        number = number << 8 | packed[offset]
    return number
