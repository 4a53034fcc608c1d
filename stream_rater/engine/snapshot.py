"""Serialization of a shard as a MessagePack header and raw arrays. Nothing is pickled."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from stream_rater.columnar.allocation import allocate_zeros
from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.pool.components import StateTables
from stream_rater.engine.pool.deleted_pool import DeletedPool
from stream_rater.engine.pool.migration import migrate_model_tables
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.pool.validation import InvalidStateError, validate_pool_state
from stream_rater.engine.shard import Shard
from stream_rater.errors import UserError
from stream_rater.jit.array_types import ByteArray, StructuredArray

SNAPSHOT_FORMAT_VERSION = 1

_NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
_DECODE_ERRORS = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, OverflowError)


class UnreadableSnapshotError(UserError):
    """A snapshot is incomplete, corrupt or in an unsupported format."""


class _TableHeader(msgspec.Struct, array_like=True):
    """The description of one array. It is stored as a list, so the field order cannot change."""

    component_name: str
    table_name: str
    dtype_index: _NonNegativeInt
    """An index into `_ShardHeader.dtype_descriptors`."""
    shape: list[_NonNegativeInt]


class _PoolHeader(msgspec.Struct):
    """The description of one pool. The field names are stored."""

    name: str
    settings: PoolSettings | None
    """None if the shard's configuration gives the same settings for this pool."""
    tables: list[_TableHeader]


class _ShardHeader(msgspec.Struct, omit_defaults=True):
    """The header of a snapshot. The encoded field names are stored."""

    configuration: Configuration
    sequence_number: int = msgspec.field(name="turn")
    dtype_descriptors: list[Any] = msgspec.field(name="layouts")
    pools: list[_PoolHeader]
    keeps_fingerprints: bool = False
    deleted_pools: dict[str, DeletedPool] = {}


def serialize_shard(shard: Shard) -> tuple[bytes, list[ByteArray]]:
    """Return the snapshot header of `shard`, and the bytes of each table.

    The bytes are views of the live arrays, so the caller must copy them before `shard` changes.
    """
    dtype_indices: dict[np.dtype[Any], int] = {}
    pool_headers, table_buffers = [], []
    for pool_name, pool in shard.pools.items():
        table_headers = []
        for component_name, tables in pool.export_state().items():
            for table_name, table in tables.items():
                dtype_index = dtype_indices.setdefault(table.dtype, len(dtype_indices))
                table_headers.append(
                    _TableHeader(component_name, table_name, dtype_index, list(table.shape))
                )
                table_buffers.append(_view_as_bytes(table))
        has_own_settings = pool.settings != shard.configuration.get_pool_settings(pool_name)
        settings = pool.settings if has_own_settings else None
        pool_headers.append(_PoolHeader(pool_name, settings, table_headers))
    descriptors = list(map(dtype_to_descr, dtype_indices))
    header = _ShardHeader(
        shard.configuration,
        shard.sequence_number,
        descriptors,
        pool_headers,
        shard.keeps_fingerprints,
        shard.deleted_pools,
    )
    return bytes([SNAPSHOT_FORMAT_VERSION]) + msgspec.msgpack.encode(header), table_buffers


class ShardLoader:
    """Restores a shard from a snapshot, without an intermediate copy of its tables.

    The constructor allocates the tables that `header` describes, which must total `content_bytes`.
    The caller fills `table_buffers` in order, then calls `build_shard`. The constructor and
    `build_shard` raise `UnreadableSnapshotError` if the snapshot is invalid.
    """

    def __init__(self, header: bytes, content_bytes: int) -> None:
        if (format_version := int.from_bytes(header[:1])) != SNAPSHOT_FORMAT_VERSION:
            raise UnreadableSnapshotError(
                f"snapshot has format {format_version}, "
                f"and this release reads {SNAPSHOT_FORMAT_VERSION}"
            )
        try:
            self._header = msgspec.msgpack.decode(header[1:], type=_ShardHeader)
            self._tables_by_pool = _allocate_tables(self._header, content_bytes)
            self.table_buffers = [
                _view_as_bytes(table) for tables in self._tables_by_pool for table in tables
            ]
        except _DECODE_ERRORS as error:
            raise UnreadableSnapshotError(f"snapshot header is corrupt: {error}") from error

    def build_shard(self) -> Shard:
        """Validate the filled tables, and return the shard that holds them."""
        try:
            return self._restore_shard()
        except KeyError as error:
            raise UnreadableSnapshotError(f"snapshot has no component or table {error}") from error
        except _DECODE_ERRORS as error:
            raise UnreadableSnapshotError(f"snapshot is inconsistent: {error}") from error

    def _restore_shard(self) -> Shard:
        configuration = self._header.configuration
        shard = Shard(configuration)
        shard.sequence_number = self._header.sequence_number
        shard.keeps_fingerprints = self._header.keeps_fingerprints
        shard.deleted_pools = self._header.deleted_pools
        for pool_header, tables in zip(self._header.pools, self._tables_by_pool, strict=True):
            state: StateTables = {}
            for table_header, table in zip(pool_header.tables, tables, strict=True):
                state.setdefault(table_header.component_name, {})[table_header.table_name] = table
            settings = pool_header.settings or configuration.get_pool_settings(pool_header.name)
            pool = Pool(pool_header.name, settings)
            if pool.name in shard.pools:
                raise InvalidStateError(f"pool {pool.name!r} is listed twice")
            components = pool.list_components()
            migrate_model_tables(state, components)
            validate_pool_state(state, components)
            pool.restore_state(state)
            shard.add_pool(pool)
        return shard


def _allocate_tables(header: _ShardHeader, content_bytes: int) -> list[list[StructuredArray]]:
    """Return zeroed tables for each pool of `header`, if their sizes total `content_bytes`."""
    dtypes = [descr_to_dtype(_restore_tuples(item)) for item in header.dtype_descriptors]
    described_bytes = sum(
        math.prod(table.shape) * dtypes[table.dtype_index].itemsize
        for pool in header.pools
        for table in pool.tables
    )
    if described_bytes != content_bytes:
        raise InvalidStateError(
            f"expected {described_bytes} bytes of tables, found {content_bytes}"
        )
    if any(dtype.hasobject for dtype in dtypes):
        raise InvalidStateError("a dtype contains Python objects")
    return [
        [allocate_zeros(tuple(table.shape), dtypes[table.dtype_index]) for table in pool.tables]
        for pool in header.pools
    ]


def _view_as_bytes(table: StructuredArray) -> ByteArray:
    return table.reshape(-1).view(np.uint8)


def _restore_tuples(descriptor: Any) -> Any:
    """Return the dtype `descriptor` with the tuples that MessagePack has decoded as lists."""
    if isinstance(descriptor, str):
        return descriptor
    return [
        (name, _restore_tuples(field_type), *map(tuple, shape))
        for name, field_type, *shape in descriptor
    ]
