"""The checkpoint, which records how far a ledger partition has been published.

Output that was written after it is found by reading the output topics (see `output_tail`). Each
`name=` below is the field's stored JSON key, and must not change.
"""

import zlib
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stream_rater.events.topics import Topic
from stream_rater.ledger.records import CorruptCheckpointError, IncompatibleLedgerError

CHECKPOINT_FORMAT_VERSION = 3
"""Format 1 has no `output`, because it was committed in one transaction with the output. Formats 1
and 2 have no `halts`."""
MIXED_VERSIONS_DIGEST = -1
"""The `ratings_digest` of a partition whose ratings were published by two algorithm versions.

No replay produces this value.
"""


class LedgerCursor(NamedTuple):
    """A point in the order in which records are applied. See `LedgerPosition` for the fields."""

    offset: int
    deferred_offset: int = 0


class LedgerPosition(Struct, frozen=True):
    """A shard's position in the ledger, with digests of the records and of the rating changes."""

    offset: int = 0
    """The offset of the next ledger record."""
    last_checksum: int = 0
    """The checksum of the record at `offset - 1`."""
    ledger_digest: int = 0
    """The running CRC-32 of the checksums of all records before `offset`."""
    ratings_digest: int = 0
    """The sum of the hashes of all rating changes, modulo 2**32."""
    recalculation_count: int = msgspec.field(default=0, name="recalculations")
    deferred_offset: int = 0
    """The offset up to which a halt's deferred entries are applied, if the record at `offset - 1`
    is its `resume` command. Otherwise 0."""

    @property
    def cursor(self) -> LedgerCursor:
        return LedgerCursor(self.offset, self.deferred_offset)

    @property
    def sort_key(self) -> tuple[int, int, int]:
        """Increases with each micro-batch and recalculation, under every algorithm version."""
        return self.offset, self.deferred_offset, self.recalculation_count


class OutputOffsets(Struct, frozen=True):
    """The writer of a checkpoint, and the offsets from which its later output is stored."""

    producer_id: int
    producer_epoch: int
    end_offsets: dict[Topic, list[int]]
    """One offset for each partition that the writer has fenced."""

    @property
    def producer(self) -> tuple[int, int]:
        return self.producer_id, self.producer_epoch


class PartialPublish(Struct, frozen=True):
    """The progress of a micro-batch or recalculation whose output is not completely published."""

    start_offset: int = msgspec.field(name="start")
    """The micro-batch's first ledger offset. For a recalculation, the checkpoint's own offset."""
    sent_count: int = msgspec.field(default=0, name="sent")
    """The number of leading records that a transaction of checkpoint format 1 has committed."""
    partition_sent_counts: dict[Topic, list[int]] = {}
    """The number of further records that each output partition has.

    The length of a list is the partition count by which the topic's records are routed.
    """

    def resize_sent_counts(self, offsets: OutputOffsets) -> PartialPublish:
        """Return this progress with a count for each output partition that records are routed to.

        A topic that has counts keeps them, unless it was recreated with fewer partitions.
        """
        sent_counts = {}
        for topic, end_offsets in offsets.end_offsets.items():
            counts = self.partition_sent_counts.get(topic, [])
            can_keep_counts = 0 < len(counts) <= len(end_offsets)
            sent_counts[topic] = counts if can_keep_counts else [0] * len(end_offsets)
        return PartialPublish(self.start_offset, self.sent_count, sent_counts)


class Recalculation(Struct, frozen=True):
    """A republication of ratings after a change of algorithm version.

    It increments each affected player's `version`, the change counter in `rating-changed`, without
    a ledger entry. So every replay must apply it too.
    """

    offset: int
    since_sequence_number: int = msgspec.field(name="since_turn")
    """Ratings that changed after this `Shard.sequence_number` are republished."""
    timestamp_microseconds: int = msgspec.field(name="at")
    deferred_offset: int = 0

    @property
    def cursor(self) -> LedgerCursor:
        return LedgerCursor(self.offset, self.deferred_offset)


class Resumption(Struct, frozen=True):
    """The `resume` command that ends a halt."""

    offset: int
    skips_entry: bool


class Halt(Struct, frozen=True, kw_only=True):
    """An entry that raised an unexpected exception in one pool (see `halts`).

    It is stored before any later output is published, and every replay follows it, even in a
    release in which the entry does not raise.
    """

    pool: str
    offset: int
    game_index: int
    """The index of the failed game in its record, or 0 for a control entry."""
    entry: str
    """A description of the entry, for messages."""
    error: str
    can_retry: bool
    """False for a tick or a configuration."""
    resumption: Resumption | None = None
    """None while the halt is open."""

    @property
    def location(self) -> tuple[int, int]:
        return self.offset, self.game_index

    @property
    def is_skipped(self) -> bool:
        return bool(self.resumption and self.resumption.skips_entry)

    def describe_failure(self) -> str:
        return (
            f"pool {self.pool!r} is halted at ledger offset {self.offset}: "
            f"{self.entry} raised {self.error}; see docs/runbook.md#streamraterpoolhalted"
        )


class SnapshotLocation(Struct, frozen=True):
    id: str
    start_offset: int = msgspec.field(name="start")
    """The offset of the first chunk in the snapshot partition."""
    end_offset: int = msgspec.field(name="end")
    """The offset after the last chunk in the snapshot partition."""
    header_bytes: int
    total_bytes: int = msgspec.field(name="bytes")
    checksum: int
    position: LedgerPosition = msgspec.field(name="tally")
    """The shard's ledger position when the snapshot was taken."""


class Checkpoint(Struct, frozen=True, kw_only=True):
    format_version: int = msgspec.field(default=CHECKPOINT_FORMAT_VERSION, name="format")
    partition_count: int = msgspec.field(name="partitions")
    position: LedgerPosition = msgspec.field(default=LedgerPosition(), name="tally")
    partial_publish: PartialPublish | None = msgspec.field(default=None, name="unfinished")
    recalculations: tuple[Recalculation, ...] = ()
    snapshots: tuple[SnapshotLocation, ...] = ()
    """Sorted from newest to oldest."""
    output: OutputOffsets | None = None
    """Set by the writer. None if no output can follow this checkpoint."""
    halts: tuple[Halt, ...] = ()
    """In the order of their detection. Resumed halts remain, because a replay needs them."""

    @property
    def open_halts(self) -> list[Halt]:
        return [halt for halt in self.halts if not halt.resumption]

    def get_open_halt(self, pool: str) -> Halt | None:
        """Return the halt of `pool` that must be resumed first, or None if it is not halted."""
        pool_halts = (halt for halt in self.open_halts if halt.pool == pool)
        return min(pool_halts, key=lambda halt: halt.location, default=None)


class _FormatHeader(Struct):
    """The only field that checkpoints of every format version have."""

    format_version: int = msgspec.field(name="format")


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    """Encode `checkpoint` as a JSON object whose last field is the CRC-32 of the bytes before."""
    return _append_checksum(msgspec.json.encode(checkpoint).removesuffix(b"}"))


def decode_checkpoint(value: bytes | None) -> Checkpoint:
    """Decode a record value, or raise `CorruptCheckpointError` or `IncompatibleLedgerError`."""
    value = value or b""
    try:
        format_version = msgspec.json.decode(value, type=_FormatHeader).format_version
        if not 1 <= format_version <= CHECKPOINT_FORMAT_VERSION:
            raise IncompatibleLedgerError(
                f"the checkpoint has format {format_version}, and this release reads "
                f"1 to {CHECKPOINT_FORMAT_VERSION}: upgrade stream-rater"
            )
        if value != _append_checksum(value.rpartition(b",")[0]):
            raise ValueError("checksum mismatch")
        checkpoint = msgspec.json.decode(value, type=Checkpoint)
        return replace(checkpoint, format_version=CHECKPOINT_FORMAT_VERSION)
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"the checkpoint is corrupt: {error}") from error


def _append_checksum(unclosed_json: bytes) -> bytes:
    return b'%b,"checksum":%d}' % (unclosed_json, zlib.crc32(unclosed_json))
