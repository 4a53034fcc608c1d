"""A strict reader of untrusted `.npz` archives, whose memory and time are linear in their size.

`np.load` allocates whatever size a header declares, decompresses without a limit, and evaluates
each header as a Python literal, which can raise almost any exception.
"""

import io
import math
import re
import struct
import zipfile

import numpy as np

from stream_rater.jit.array_types import StructuredArray

MAX_ARCHIVE_MEMBERS = 1000
MAX_DTYPE_DEPTH = 4
"""The maximum nesting of structured dtypes."""

_DIRECTORY_ENTRY_SIGNATURE = b"PK\x01\x02"
_NPY_PREFIX = b"\x93NUMPY\x01\x00"
"""The magic string and the version 1.0 of the `.npy` format."""
_ZIP_ERRORS = (zipfile.BadZipFile, struct.error, EOFError, OverflowError, RuntimeError)


def read_npz_archive(data: bytes) -> dict[str, StructuredArray]:
    """Return the arrays of the archive `data` by name, as writable copies.

    Raises `ValueError` unless `data` is what `np.savez` writes for little-endian numeric arrays.
    """
    # `ZipFile` creates an object for each entry of the central directory, so count them first.
    if data.count(_DIRECTORY_ENTRY_SIGNATURE) > MAX_ARCHIVE_MEMBERS:
        raise ValueError(f"the archive has more than {MAX_ARCHIVE_MEMBERS} members")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _validate_members(archive.infolist(), len(data))
            return {
                member.filename.removesuffix(".npy"): _read_array(archive, member)
                for member in archive.infolist()
            }
    except _ZIP_ERRORS as error:
        raise ValueError(f"invalid zip archive: {error!r}") from error


def _validate_members(members: list[zipfile.ZipInfo], archive_bytes: int) -> None:
    names = set()
    for member in members:
        if not member.filename.endswith(".npy"):
            raise ValueError(f"member {member.filename!r} is not a `.npy` file")
        if member.filename in names:
            raise ValueError(f"member {member.filename!r} is in the archive twice")
        if member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size:
            raise ValueError(f"member {member.filename!r} is compressed")
        names.add(member.filename)
    # This also bounds members that overlap, each of which could span the whole archive.
    if (declared_bytes := sum(member.file_size for member in members)) > archive_bytes:
        raise ValueError(
            f"the members declare {declared_bytes} bytes, and the archive has {archive_bytes}"
        )


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StructuredArray:
    with archive.open(member) as file:
        prefix, length_field = file.read(len(_NPY_PREFIX)), file.read(2)
        header = file.read(int.from_bytes(length_field, "little"))
        if prefix != _NPY_PREFIX or not _HEADER_PATTERN.fullmatch(header):
            raise ValueError(f"member {member.filename!r} has no `.npy` header of a numeric array")
        shape, _, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(length_field + header))
        declared_bytes = math.prod(shape) * dtype.itemsize
        if declared_bytes != (actual_bytes := member.file_size - file.tell()):
            raise ValueError(
                f"member {member.filename!r} declares {declared_bytes} bytes, "
                f"and has {actual_bytes}"
            )
    # Reopen the member, because a seek would disable the CRC check. NumPy copies it in chunks.
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _compile_header_pattern() -> re.Pattern[bytes]:
    """Return the grammar of the `.npy` header of a numeric array with one or two dimensions."""
    dtype = scalar = r"'(?:\|[biu]1|<[iu][248]|<f[48]|\|V[1-9])'"  # `V` is padding.
    field_shape = r"\([1-9]\d{0,2},(?: [1-9]\d{0,2})?\)"
    for _ in range(MAX_DTYPE_DEPTH):
        dtype = rf"(?:{scalar}|\[(?:\('\w*', {dtype}(?:, {field_shape})?\)(?:, |(?=\])))++\])"
    shape = r"\((?:0|[1-9]\d{0,17}),(?: [1-9]\d{0,2})?\)"
    return re.compile(
        rf"\{{'descr': {dtype}, 'fortran_order': False, 'shape': {shape}, \}} *\n".encode()
    )


_HEADER_PATTERN = _compile_header_pattern()
