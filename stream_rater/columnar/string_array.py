"""A column of strings that kernels can read, with no Python object per string."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stream_rater.columnar.ragged import compute_list_offsets, concatenate_offsets, take_offsets
from stream_rater.jit.array_types import ByteArray, HashArray, IntArray, StructuredArray
from stream_rater.jit.decorators import inline_before_typing, inline_function, kernel
from stream_rater.jit.intrinsics import copy_bytes

_STORED_TABLE_NAMES = ("data", "bounds")
"""The names under which snapshots store the fields `data` and `offsets` of a `StringArray`."""


class StringArray(NamedTuple):
    """Strings stored as concatenated UTF-8 bytes, with the offset at which each starts.

    >>> StringArray.from_strings(["ana", "鈴木", ""]).take(np.array([1, 0])).to_strings()
    ['鈴木', 'ana']
    """

    data: ByteArray
    offsets: IntArray

    @staticmethod
    def from_strings(strings: Sequence[str]) -> StringArray:
        # Joining with NUL separators is several times faster than encoding each string. The slow
        # path is for strings that contain a NUL themselves.
        data = np.frombuffer(bytearray("\0".join(strings), "utf-8"), np.uint8)
        if len(data) - np.count_nonzero(data) >= len(strings):
            return StringArray.from_bytes([string.encode() for string in strings])
        offsets = np.zeros(len(strings) + 1, np.int64)
        _remove_separators(data, offsets)
        return StringArray(data[: offsets[-1]], offsets)

    @staticmethod
    def from_bytes(strings: Sequence[bytes]) -> StringArray:
        return StringArray(
            np.frombuffer(bytearray().join(strings), np.uint8), compute_list_offsets(strings)
        )

    @staticmethod
    def from_tables(tables: dict[str, StructuredArray]) -> StringArray:
        """Return the strings that `to_tables` exported. Other keys of `tables` are ignored."""
        return StringArray(*(tables[name] for name in _STORED_TABLE_NAMES))

    def to_tables(self) -> dict[str, StructuredArray]:
        """Return `data` and `offsets` by their stored table names, without copying them."""
        return dict(zip(_STORED_TABLE_NAMES, self, strict=True))

    @staticmethod
    def concatenate(parts: Sequence[StringArray]) -> StringArray:
        data = np.concatenate([part.data for part in parts])
        return StringArray(data, concatenate_offsets([part.offsets for part in parts]))

    @property
    def string_count(self) -> int:
        return len(self.offsets) - 1

    def get_string(self, index: int) -> str:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes().decode()

    def to_byte_strings(self) -> list[bytes]:
        data = self.data.tobytes()
        return [data[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def to_strings(self) -> list[str]:
        return list(map(bytes.decode, self.to_byte_strings()))

    def take(self, indices: IntArray) -> StringArray:
        offsets = take_offsets(self.offsets, indices)
        result = StringArray(np.empty(offsets[-1], np.uint8), offsets)
        _gather_strings(self, indices, result)
        return result

    def compute_hashes(self) -> HashArray:
        """Return a 64-bit hash of each string.

        Snapshots store these hashes, so the hash function is part of the snapshot format.
        """
        hashes = np.empty(self.string_count, np.uint64)
        _hash_strings(self, hashes)
        return hashes


@inline_before_typing
def get_string_bytes(strings: StringArray, index: int) -> ByteArray:
    return strings.data[strings.offsets[index] : strings.offsets[index + 1]]


@inline_function
def write_bytes(target: ByteArray, offset: int, data: ByteArray) -> int:
    """Copy `data` to `target` at `offset`, and return the offset after it."""
    copy_bytes(target, offset, data, 0, len(data))
    return offset + len(data)


@inline_function
def mix_hash(digest: Any, word: Any) -> Any:
    """Mix `word` into the 64-bit `digest` with SplitMix64's finalizer (Steele et al., 2014)."""
    bits = (np.uint64(digest) ^ np.uint64(word)) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline_function
def read_word(data: ByteArray, start: int, size: int) -> Any:
    """Return the `size` bytes (at most 8) at `start` as a little-endian unsigned integer."""
    word = np.uint64(0)
    for byte_index in range(size):
        word |= np.uint64(data[np.uint64(start + byte_index)]) << np.uint64(8 * byte_index)
    return word


@kernel
def _hash_strings(strings: StringArray, hashes: HashArray) -> None:
    for index in range(len(hashes)):
        data, start, stop = strings.data, strings.offsets[index], strings.offsets[index + 1]
        digest = mix_hash(0, stop - start)
        while start + 8 <= stop:
            digest = mix_hash(digest, read_word(data, start, 8))
            start += 8
        if start + 8 <= len(data):  # One load and a mask are faster than a loop over the bytes.
            last_word = read_word(data, start, 8) & np.uint64((1 << 8 * (stop - start)) - 1)
        else:
            last_word = read_word(data, start, stop - start)
        hashes[index] = mix_hash(digest, last_word)


@kernel
def _remove_separators(data: ByteArray, offsets: IntArray) -> None:
    """Remove the NUL separators from `data` in place, and write each string's end to `offsets`."""
    # Unsigned indices skip numba's check for negative indices.
    size, offset_index = np.uint64(0), np.uint64(1)
    for byte in data:
        if byte:
            data[size] = byte
            size += np.uint64(1)
        else:
            offsets[offset_index] = size
            offset_index += np.uint64(1)
    offsets[-1] = size


@kernel
def _gather_strings(strings: StringArray, indices: IntArray, result: StringArray) -> None:
    for index, source_index in enumerate(indices):
        write_bytes(result.data, result.offsets[index], get_string_bytes(strings, source_index))
