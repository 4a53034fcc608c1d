"""The state that a live pool accumulates during a rebuild.

In a rebuild, a client recomputes a pool from the ledger, and uploads it serialized, in parts.
The state consists of those parts, and of the entries that the live pool has applied since the
rebuild began.

A rebuild is cancelled if its client sends no part for `REBUILD_TIMEOUT_MICROSECONDS`, or if the
entries that the rebuilds of a shard have buffered exceed `MAX_BUFFERED_BYTES` in total.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.batches.game_features import GameFeatures
from stream_rater.columnar.ragged import split_by_size
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.entries import CommandEntry
from stream_rater.jit.array_types import StructuredArray

REBUILD_TIMEOUT_MICROSECONDS = 15 * 60 * 1_000_000
"""The maximum interval between two commands of a rebuild."""
MAX_BUFFERED_BYTES = 256 << 20
"""The limit on the sum of `buffered_bytes` over a shard. A switch or a snapshot needs one copy."""
MAX_BUFFERED_SIZE = 10_000_000
"""The limit on one rebuild's `buffered_size`, with which the entries of release 0.1.0 replay."""
_COMMAND_OVERHEAD_BYTES = 128
"""The size of the Python objects that hold an encoded command."""
_OFFSET_BYTES = 8
_PARTICIPANTS_PER_REPLAYED_BATCH = 100_000
"""The size of the batches into which `iter_entries` splits the buffered games."""
_STORED_GAME_COLUMNS = (
    ("ids", "ids bounds"),
    ("pools", "pools bounds"),
    "facts",
    "side_bounds",
    "sides",
    "seat_bounds",
    "seats",
    ("players", "players bounds"),
)
"""The snapshot table of each required field of `GameBatch`. A column of strings has two tables.

In these stored names, `bounds` are array offsets, `facts` are game attributes and `seats`
are participants.
"""
_STORED_FEATURE_COLUMNS = (
    "feature offsets",
    "features",
    ("feature keys", "feature key offsets"),
    ("feature values", "feature value offsets"),
)
"""The snapshot table of each field of `GameFeatures`. They are absent if no game has features."""

type _StoredNames = tuple[str | tuple[str, str], ...]


class RebuildMetadata(msgspec.Struct):
    """The progress of a rebuild. Snapshots store it under the encoded names, in table `notes`."""

    rebuild_id: str = msgspec.field(name="rebuild")
    last_activity_at: int = msgspec.field(name="heard_at")
    game_count: int = msgspec.field(default=0, name="games")
    buffered_size: int = msgspec.field(default=0, name="missed")
    """The participants plus the command bytes in the buffered entries of release 0.1.0."""
    commands: list[tuple[int, bytes]] = []
    """For each buffered command: the number of games buffered before it, and its encoded entry."""
    reserved_bytes: int | msgspec.UnsetType = msgspec.UNSET
    """The size of the parts that the pool's own state justifies. If unset, they have no limit."""
    buffered_bytes: int | msgspec.UnsetType = msgspec.UNSET
    """The memory of the buffered entries that `buffered_size` does not count. Unset means 0."""


class RebuildBuffer:
    def __init__(self, rebuild_id: str, timestamp_microseconds: int) -> None:
        self.metadata = RebuildMetadata(rebuild_id, timestamp_microseconds)
        self.parts: dict[int, bytes | memoryview] = {}
        """The data of each `rebuild-part` command, by part number."""
        self.total_part_bytes = 0
        self.game_batches: list[GameBatch] = []

    def store_part(self, number: int, data: bytes) -> None:
        """Store `data` as part `number`, replacing any earlier part with that number."""
        self.total_part_bytes += len(data) - len(self.parts.get(number, b""))
        self.parts[number] = data

    def join_parts(self) -> bytes:
        """Return the parts in order. They become views of the result, which frees their memory."""
        numbers = sorted(self.parts)
        data = b"".join(self.parts[number] for number in numbers)
        remainder = memoryview(data)
        for number in numbers:
            length = len(self.parts[number])
            self.parts[number], remainder = remainder[:length], remainder[length:]
        return data

    def buffer_entry(self, entry: GameBatch | CommandEntry, counts_bytes: bool) -> None:
        """Append games that the live pool has accepted, or a command that it has applied.

        `counts_bytes` selects whether `entry` adds to `buffered_bytes` or to `buffered_size`.
        """
        metadata = self.metadata
        if isinstance(entry, CommandEntry):
            encoded_entry = msgspec.msgpack.encode(entry)
            metadata.commands.append((metadata.game_count, encoded_entry))
            size, byte_count = len(encoded_entry), len(encoded_entry) + _COMMAND_OVERHEAD_BYTES
        elif entry.game_count:
            metadata.game_count += entry.game_count
            self._append_games(entry)
            size, byte_count = len(entry.participants), _count_game_bytes(entry)
        else:
            return
        if counts_bytes:
            metadata.buffered_bytes = self.buffered_bytes + byte_count
        else:
            metadata.buffered_size += size

    def _append_games(self, games: GameBatch) -> None:
        """Append `games`, and merge batches until each has over twice the games of the next one.

        This keeps their number logarithmic, because a small batch's overhead exceeds its data.
        """
        batches, merged_count = self.game_batches, games.game_count
        start_index = len(batches)
        while start_index and batches[start_index - 1].game_count <= 2 * merged_count:
            start_index -= 1
            merged_count += batches[start_index].game_count
        batches[start_index:] = [GameBatch.concatenate([*batches[start_index:], games])]

    @property
    def buffered_bytes(self) -> int:
        return self.metadata.buffered_bytes or 0

    @property
    def has_overflowed(self) -> bool:
        return self.metadata.buffered_size > MAX_BUFFERED_SIZE

    def is_expired(self, now_microseconds: int) -> bool:
        return now_microseconds - self.metadata.last_activity_at > REBUILD_TIMEOUT_MICROSECONDS

    def iter_entries(self) -> Iterator[GameBatch | CommandEntry]:
        """Yield the buffered games and commands in ledger order."""
        games = GameBatch.concatenate(self.game_batches) if self.game_batches else None
        yielded_count = 0
        end_marker = (self.metadata.game_count, None)
        for preceding_count, encoded_entry in [*self.metadata.commands, end_marker]:
            if games is not None and preceding_count > yielded_count:
                offsets = games.game_participant_offsets[yielded_count : preceding_count + 1]
                for start, stop in split_by_size(offsets, _PARTICIPANTS_PER_REPLAYED_BATCH):
                    yield games.take(np.arange(yielded_count + start, yielded_count + stop))
                yielded_count = preceding_count
            if encoded_entry:
                yield msgspec.msgpack.decode(encoded_entry, type=CommandEntry)

    def export_state(self) -> dict[str, StructuredArray]:
        tables = {"notes": np.frombuffer(msgspec.msgpack.encode(self.metadata), np.uint8)}
        for part_number, data in self.parts.items():
            tables[f"part {part_number}"] = np.frombuffer(data, np.uint8)
        if self.game_batches:
            tables |= _export_games(GameBatch.concatenate(self.game_batches))
        return tables

    @staticmethod
    def from_state(tables: dict[str, StructuredArray]) -> RebuildBuffer:
        buffer = RebuildBuffer("", 0)
        buffer.metadata = msgspec.msgpack.decode(tables["notes"].tobytes(), type=RebuildMetadata)
        for name, table in tables.items():
            if name.startswith("part "):
                buffer.store_part(int(name.removeprefix("part ")), table.tobytes())
        if buffer.metadata.game_count:
            buffer.game_batches = [restore_games(tables)]
        return buffer


def _count_game_bytes(games: GameBatch) -> int:
    """Return the size of `games` as a sum over the games, so that batch boundaries do not matter.

    That omits the first element of each offset array. Every game counts a feature offset, which it
    gets when it is merged with a game that has features.
    """
    tables = [games.game_attributes, games.sides, games.participants]
    string_columns = [games.game_ids, games.pool_names, games.player_ids]
    if features := games.features:
        tables.append(features.rows)
        string_columns += features.keys, features.values
    offset_count = 2 * games.game_count + len(games.sides)
    offset_count += sum(strings.string_count for strings in string_columns)
    return (
        sum(table.nbytes for table in tables)
        + sum(int(strings.offsets[-1]) for strings in string_columns)
        + _OFFSET_BYTES * offset_count
    )


def _export_games(games: GameBatch) -> dict[str, StructuredArray]:
    tables = _export_columns(_STORED_GAME_COLUMNS, games[:-1])
    if games.features:
        tables |= _export_columns(_STORED_FEATURE_COLUMNS, games.features)
    return tables


def _export_columns(
    stored_names: _StoredNames, columns: tuple[Any, ...]
) -> dict[str, StructuredArray]:
    tables: dict[str, StructuredArray] = {}
    for stored_name, column in zip(stored_names, columns, strict=True):
        if isinstance(stored_name, str):
            tables[stored_name] = column
        else:
            tables.update(zip(stored_name, column, strict=True))
    return tables


def restore_games(tables: dict[str, StructuredArray]) -> GameBatch:
    """Return the buffered games in the exported `tables`, without validating them.

    Raises `KeyError` if a column is missing.
    """
    features = None
    if any(stored_name in tables for stored_name in _STORED_FEATURE_COLUMNS):
        features = GameFeatures._make(_restore_columns(_STORED_FEATURE_COLUMNS, tables))
    return GameBatch._make([*_restore_columns(_STORED_GAME_COLUMNS, tables), features])


def _restore_columns(
    stored_names: _StoredNames, tables: dict[str, StructuredArray]
) -> Iterator[Any]:
    return (
        tables[stored_name]
        if isinstance(stored_name, str)
        else StringArray._make(tables[name] for name in stored_name)
        for stored_name in stored_names
    )


def has_games(tables: dict[str, StructuredArray]) -> bool:
    """Return whether the exported `tables` include a column of buffered games."""
    return any(stored_name in tables for stored_name in _STORED_GAME_COLUMNS)
