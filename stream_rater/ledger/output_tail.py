"""The output tail: the output records that were written after the last checkpoint.

The last record of each output batch has a header with an `OutputPosition`. A result is sent only
after all earlier results are acknowledged, so the latest position of each output partition tells
exactly which records are published.
"""

from collections.abc import Mapping
from typing import Annotated, NamedTuple, Self

import msgspec
from msgspec.structs import astuple, replace

from stream_rater.events.topics import Topic
from stream_rater.ledger.checkpoint import Checkpoint, LedgerPosition, PartialPublish
from stream_rater.ledger.records import CorruptRecordError

POSITION_HEADER = "stream-rater.position"
# Format 1 of the header has 8 integers, and format 2 adds `deferred_offset`.
_HeaderFields = Annotated[list[int], msgspec.Meta(min_length=8, max_length=9)]


class OutputPosition(NamedTuple):
    """A result's ledger position, and the count of its records in one output partition.

    A result is the output of one micro-batch or one recalculation.
    """

    start_offset: int
    """The ledger offset at which the result's micro-batch starts."""
    ledger_position: LedgerPosition
    """The shard's position after the result."""
    record_count: int
    """The number of the result's records in all output partitions."""
    sent_count: int
    """The number of those in this partition, up to and including the record with the header."""

    def encode_header(self, added_count: int) -> tuple[str, bytes]:
        """Return the header of the record that is `added_count` records after this position.

        Its value is a JSON array of integers, whose order is part of the stored format.
        """
        fields = self.start_offset, self.record_count, self.sent_count + added_count
        return POSITION_HEADER, msgspec.json.encode(fields + astuple(self.ledger_position))

    @classmethod
    def decode_header(cls, value: bytes | None) -> Self:
        """Invert `encode_header`, or raise `CorruptRecordError`."""
        try:
            start_offset, record_count, sent_count, *position = msgspec.json.decode(
                value or b"", type=_HeaderFields
            )
        except ValueError as error:
            raise CorruptRecordError(
                f"the {POSITION_HEADER} header of an output record is corrupt: {error}"
            ) from error
        return cls(start_offset, LedgerPosition(*position), record_count, sent_count)


type OutputTail = Mapping[tuple[Topic, int], OutputPosition]
"""The last position in each output partition that has records after the checkpoint."""


def advance_checkpoint(checkpoint: Checkpoint, tail: OutputTail) -> Checkpoint:
    """Return the checkpoint that also covers the records in `tail`."""
    if not (tail and checkpoint.output):
        return checkpoint
    latest = max(tail.values(), key=lambda position: position.ledger_position.sort_key)
    latest_key = latest.ledger_position.sort_key
    if latest_key > checkpoint.position.sort_key:
        progress = PartialPublish(latest.start_offset).resize_sent_counts(checkpoint.output)
        checkpoint = replace(checkpoint, position=latest.ledger_position)
    elif latest_key == checkpoint.position.sort_key and checkpoint.partial_publish:
        progress = checkpoint.partial_publish
    else:
        return checkpoint
    sent_counts = {topic: list(counts) for topic, counts in progress.partition_sent_counts.items()}
    for (topic, partition), position in tail.items():
        if position.ledger_position.sort_key == latest_key:
            sent_counts[topic][partition] = position.sent_count
    if progress.sent_count + sum(map(sum, sent_counts.values())) >= latest.record_count:
        return replace(checkpoint, partial_publish=None)
    return replace(checkpoint, partial_publish=replace(progress, partition_sent_counts=sent_counts))
