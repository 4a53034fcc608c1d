"""The binary format of ledger records. A record holds one entry, behind a checksummed header.

    "SRL" | format u8 | kind u8 | partition count u32 | CRC-32 of the body u32 | body in msgpack

The body of a games record is its columns, as little-endian arrays. Variable-length columns store
lengths instead of offsets, so that consecutive records can be concatenated and decoded once.

Format 2 is a games record with the columns of `GameFeatures` appended. Every other record is
written in format 1.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import NamedTuple

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from stream_rater.batches.feature_validation import validate_features
from stream_rater.batches.game_batch import (
    GAME_ATTRIBUTES_DTYPE,
    PARTICIPANT_DTYPE,
    SIDE_DTYPE,
    GameBatch,
)
from stream_rater.batches.game_features import FEATURE_DTYPE, GameFeatures
from stream_rater.columnar.ragged import offsets_to_lengths
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.entries import ControlEntry, LedgerEntry
from stream_rater.errors import UserError
from stream_rater.jit.array_types import IntArray, StructuredArray
from stream_rater.jit.decorators import kernel

BASE_FORMAT_VERSION, FEATURES_FORMAT_VERSION = 1, 2
DEFAULT_MICRO_BATCH_BYTES, MAX_MICRO_BATCH_BYTES = 2 << 20, 8 << 20
"""The size limit of a micro-batch (consecutive records that are applied together), and the value
to which that limit may grow in a shard with many pools. A single record may exceed both. Applying a
micro-batch takes about ten times its size in memory."""

_MAGIC = b"SRL"
_GAMES_KIND, _CONTROL_KIND = 0, 1
_HEADER = struct.Struct("<3sBBII")
_LENGTH_DTYPE = np.dtype("<u4")
_FEATURE_STRING_LENGTH_DTYPE = np.dtype("u1")
_VERSION_INDEX = len(_MAGIC)
_COLUMN_COUNT, _FEATURE_COLUMN_COUNT = 11, 6
_decode_columns = msgspec.msgpack.Decoder(list[memoryview]).decode
_decode_control_entry = msgspec.msgpack.Decoder(ControlEntry).decode


class LedgerError(UserError):
    """The ledger or its checkpoint is invalid. Continuing could contradict published ratings."""


class IncompatibleLedgerError(LedgerError):
    """The data is intact, but has another format or partition count. A repair must not skip it."""


class CorruptRecordError(LedgerError):
    """A ledger record fails its checksum, cannot be decoded, or was written by another program."""


class MissingRecordError(LedgerError):
    """The offsets of the ledger's records are not consecutive."""


class LedgerTruncatedError(LedgerError):
    """The ledger has lost records, at its start or its end, that recovery needs."""


class ChecksumMismatchError(LedgerError):
    """The ledger's records differ from those that the checkpoint was written for."""


class MissingCheckpointError(LedgerError):
    """A partition has ledger records or snapshots, but no checkpoint."""


class CorruptCheckpointError(LedgerError):
    """The checkpoint fails its checksum or cannot be decoded."""


class PartitionCountMismatchError(LedgerError):
    """The checkpoint was written for another number of ledger partitions."""


class UnresolvedTransactionError(LedgerError):
    """A transaction of checkpoint format 1 hangs, so its output may be published only in part."""


class LedgerRecord(NamedTuple):
    offset: int
    timestamp_seconds: float
    """The Kafka record's timestamp, in seconds since the Unix epoch."""
    value: bytes

    @property
    def checksum(self) -> int:
        """The CRC-32 in the header, or 0 if the record is shorter than a header."""
        return int(_HEADER.unpack_from(self.value)[-1]) if len(self.value) >= _HEADER.size else 0

    @property
    def has_header(self) -> bool:
        """Whether the value starts with a stream-rater header."""
        return self.value.startswith(_MAGIC) and len(self.value) >= _HEADER.size

    @property
    def partition_count(self) -> int | None:
        """The ledger's partition count when the record was written, or None without a header."""
        return int(_HEADER.unpack_from(self.value)[3]) if self.has_header else None

    @property
    def has_games(self) -> bool:
        # Byte 4 of the header is the record kind.
        return self.value[4:5] == bytes([_GAMES_KIND])


def encode_entry(entry: LedgerEntry, partition_count: int) -> bytes:
    """Return the record value of `entry`, for a ledger with `partition_count` partitions."""
    version = BASE_FORMAT_VERSION
    if isinstance(entry, GameBatch):
        columns = _convert_games_to_columns(entry)
        if entry.features:
            version = FEATURES_FORMAT_VERSION
            columns += _convert_features_to_columns(entry.features)
        kind, body = _GAMES_KIND, msgspec.msgpack.encode(columns)
    else:
        kind, body = _CONTROL_KIND, msgspec.msgpack.encode(entry)
    return _HEADER.pack(_MAGIC, version, kind, partition_count, crc32(body)) + body


def compute_game_byte_offsets(games: GameBatch) -> IntArray:
    """Return the cumulative number of bytes that the games add to a record, starting with 0."""
    participant_offsets, length_bytes = games.game_participant_offsets, _LENGTH_DTYPE.itemsize
    string_bytes = (
        games.game_ids.offsets
        + games.pool_names.offsets
        + games.player_ids.offsets.take(participant_offsets)
    )
    side_bytes = games.side_offsets * (SIDE_DTYPE.itemsize + length_bytes)
    participant_bytes = participant_offsets * (PARTICIPANT_DTYPE.itemsize + length_bytes)
    # Each game has 3 lengths: those of its id, its pool name and its list of sides.
    fixed_bytes_per_game = GAME_ATTRIBUTES_DTYPE.itemsize + 3 * length_bytes
    fixed_bytes = np.arange(games.game_count + 1) * fixed_bytes_per_game
    byte_offsets = np.asarray(string_bytes + side_bytes + participant_bytes + fixed_bytes)
    if features := games.features:
        # Each game has the length of its list of features, and each feature those of 2 strings.
        row_bytes = FEATURE_DTYPE.itemsize + 2 * _FEATURE_STRING_LENGTH_DTYPE.itemsize
        byte_offsets += np.arange(games.game_count + 1) * length_bytes
        byte_offsets += features.offsets * row_bytes + features.compute_string_offsets()
    return byte_offsets


def split_into_micro_batches(
    records: Sequence[LedgerRecord], max_bytes: int = MAX_MICRO_BATCH_BYTES
) -> Iterator[Sequence[LedgerRecord]]:
    """Split `records` into runs of games records that total at most `max_bytes`.

    A record with a command, a configuration or a tick is yielded alone, as is a record larger than
    `max_bytes`.
    """
    start_index = batch_bytes = 0
    for index, record in enumerate(records):
        batch_bytes += len(record.value)
        can_append = (
            record.has_games and records[start_index].has_games and batch_bytes <= max_bytes
        )
        if index > start_index and not can_append:
            yield records[start_index:index]
            start_index, batch_bytes = index, len(record.value)
    if records:
        yield records[start_index:]


def decode_entry(micro_batch: Sequence[LedgerRecord], partition_count: int | None) -> LedgerEntry:
    """Decode `micro_batch` into one entry.

    Raises `CorruptRecordError`, or `IncompatibleLedgerError` if a record has another format version
    or partition count. If `partition_count` is None, any count is accepted.
    """
    bodies = [_extract_validated_body(record, partition_count) for record in micro_batch]
    try:
        if not micro_batch[0].has_games:
            entry: ControlEntry = _decode_control_entry(bodies[0])
            return entry
        for record in micro_batch:
            if record.value[_VERSION_INDEX] == FEATURES_FORMAT_VERSION:
                return _decode_games_with_features(micro_batch, bodies)
        return _convert_columns_to_games(_join_columns(map(_decode_columns, bodies)))
    except (ValueError, RecursionError) as error:
        raise CorruptRecordError(
            f"the record at offset {micro_batch[0].offset} is corrupt: {error}"
        ) from error


def _join_columns(columns_by_record: Iterable[list[memoryview]]) -> list[bytearray]:
    return [bytearray().join(parts) for parts in zip(*columns_by_record, strict=True)]


def _decode_games_with_features(
    micro_batch: Sequence[LedgerRecord], bodies: list[memoryview]
) -> GameBatch:
    """Decode games records of which at least one has features, or raise `ValueError`."""
    columns_by_record = list(map(_decode_columns, bodies))
    for record, record_columns in zip(micro_batch, columns_by_record, strict=True):
        has_features = record.value[_VERSION_INDEX] == FEATURES_FORMAT_VERSION
        _validate_column_count(record_columns, _COLUMN_COUNT + has_features * _FEATURE_COLUMN_COUNT)
        if not has_features:
            # Column 1 has one length for each game, as the column of feature counts does.
            record_columns.append(memoryview(bytes(len(record_columns[1]))))
            record_columns.extend([memoryview(b"")] * (_FEATURE_COLUMN_COUNT - 1))
    columns = _join_columns(columns_by_record)
    games = _convert_columns_to_games(columns[:_COLUMN_COUNT])
    return games._replace(features=_convert_columns_to_features(columns[_COLUMN_COUNT:], games))


def _validate_column_count(columns: Sized, expected_count: int) -> None:
    if len(columns) != expected_count:
        raise ValueError(f"expected {expected_count} columns, found {len(columns)}")


def _extract_validated_body(record: LedgerRecord, partition_count: int | None) -> memoryview:
    subject = f"the record at offset {record.offset}"
    if not record.has_header:
        raise CorruptRecordError(f"{subject} was not written by stream-rater")
    _, version, kind, record_partition_count, checksum = _HEADER.unpack_from(record.value)
    body = memoryview(record.value)[_HEADER.size :]
    if not BASE_FORMAT_VERSION <= version <= FEATURES_FORMAT_VERSION:
        raise IncompatibleLedgerError(
            f"{subject} has format {version}, and this release reads {BASE_FORMAT_VERSION} "
            f"to {FEATURES_FORMAT_VERSION}: upgrade stream-rater"
        )
    if (body_checksum := crc32(body)) != checksum:
        raise CorruptRecordError(
            f"{subject} is corrupt: header has checksum {checksum}, body has {body_checksum}"
        )
    if kind not in (_GAMES_KIND, _CONTROL_KIND):
        raise CorruptRecordError(f"{subject} is corrupt: unknown record kind {kind}")
    if partition_count not in (None, record_partition_count):
        raise IncompatibleLedgerError(
            f"{subject} was written for {record_partition_count} partitions, "
            f"but the ledger has {partition_count}"
        )
    return body


def _convert_games_to_columns(games: GameBatch) -> list[memoryview]:
    """Return the columns of a games record. Their order is part of the stored format."""
    offset_columns = (
        games.game_ids.offsets,
        games.pool_names.offsets,
        games.side_offsets,
        games.participant_offsets,
        games.player_ids.offsets,
    )
    item_columns = (
        games.game_ids.data,
        games.pool_names.data,
        games.sides,
        games.participants,
        games.player_ids.data,
    )
    length_columns = [
        offsets_to_lengths(offsets).astype(_LENGTH_DTYPE) for offsets in offset_columns
    ]
    columns = games.game_attributes, *length_columns, *item_columns
    return [column.view(np.uint8).data for column in columns]


def _convert_columns_to_games(columns: list[bytearray]) -> GameBatch:
    """Invert `_convert_games_to_columns`, or raise `ValueError`.

    Kernels do no bounds checking, so every length is validated here.
    """
    _validate_column_count(columns, _COLUMN_COUNT)
    game_attributes = np.frombuffer(columns[0], GAME_ATTRIBUTES_DTYPE)
    game_id_data, pool_name_data, player_id_data = (
        np.frombuffer(columns[index], np.uint8) for index in (6, 7, 10)
    )
    sides = np.frombuffer(columns[8], SIDE_DTYPE)
    participants = np.frombuffer(columns[9], PARTICIPANT_DTYPE)
    game_count = len(game_attributes)
    return GameBatch(
        StringArray(game_id_data, _decode_offsets(columns[1], game_count, len(game_id_data))),
        StringArray(pool_name_data, _decode_offsets(columns[2], game_count, len(pool_name_data))),
        game_attributes,
        _decode_offsets(columns[3], game_count, len(sides), min_length=2),
        sides,
        _decode_offsets(columns[4], len(sides), len(participants)),
        participants,
        StringArray(
            player_id_data, _decode_offsets(columns[5], len(participants), len(player_id_data))
        ),
    )


def _convert_features_to_columns(features: GameFeatures) -> list[memoryview]:
    """Return the columns that format 2 appends. Their order is part of the stored format."""
    columns = (
        offsets_to_lengths(features.offsets).astype(_LENGTH_DTYPE),
        features.rows,
        offsets_to_lengths(features.keys.offsets).astype(_FEATURE_STRING_LENGTH_DTYPE),
        features.keys.data,
        offsets_to_lengths(features.values.offsets).astype(_FEATURE_STRING_LENGTH_DTYPE),
        features.values.data,
    )
    return [column.view(np.uint8).data for column in columns]


def _convert_columns_to_features(columns: list[bytearray], games: GameBatch) -> GameFeatures | None:
    """Invert `_convert_features_to_columns` for the features of `games`, or raise `ValueError`."""
    rows = np.frombuffer(columns[1], FEATURE_DTYPE)
    keys, values = (
        StringArray(
            np.frombuffer(data, np.uint8),
            _decode_offsets(lengths, len(rows), len(data), 0, _FEATURE_STRING_LENGTH_DTYPE),
        )
        for lengths, data in (columns[2:4], columns[4:6])
    )
    offsets = _decode_offsets(columns[0], games.game_count, len(rows), min_length=0)
    features = GameFeatures(offsets, rows, keys, values)
    validate_features(features, games.game_participant_offsets)
    return features if len(rows) else None


def _decode_offsets(
    length_column: bytearray,
    list_count: int,
    item_count: int,
    min_length: int = 1,
    length_dtype: np.dtype[np.generic] = _LENGTH_DTYPE,
) -> IntArray:
    """Convert a column of list lengths to offsets, or raise `ValueError` if it is inconsistent."""
    lengths = np.frombuffer(length_column, length_dtype)
    offsets = np.empty(list_count + 1, np.int64)
    if len(lengths) != list_count or _fill_offsets(lengths, min_length, offsets) != item_count:
        raise ValueError(
            f"inconsistent columns: expected {list_count} lengths of at least {min_length} that "
            f"sum to {item_count}, found {len(lengths)} that sum to {lengths.sum()}"
        )
    return offsets


@kernel
def _fill_offsets(lengths: StructuredArray, min_length: int, offsets: IntArray) -> int:
    """Write the prefix sums of `lengths`. Return the total, or -1 if one is below `min_length`."""
    offsets[0] = 0
    for index, length in enumerate(lengths):
        if length < min_length:
            return -1
        offsets[index + 1] = offsets[index] + length
    return int(offsets[-1])
