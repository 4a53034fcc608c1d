"""Compares the published rating changes with a replay of the ledger, while the service runs.

The end offsets of `rating-changed` are fetched both before and after the checkpoints and their
output tails are read. Every change below the earlier end offsets must be in the replay, and every
change in the replay must be below the later end offsets.

A change's `version` is its sequence number among the changes of one player, starting at 1.
"""

from collections.abc import Iterator, Sequence
from itertools import compress, islice
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from stream_rater.admin.check.duplicates import CorrectionStatus, DuplicateRatings
from stream_rater.columnar.allocation import ensure_capacity
from stream_rater.columnar.string_array import StringArray
from stream_rater.columnar.string_index import StringIndex
from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.pool.deleted_pool import PublishedRatings
from stream_rater.engine.shard import Shard
from stream_rater.events.envelopes import decode_events
from stream_rater.events.rating_changed import RATING_DECIMALS, RatingChanged
from stream_rater.events.topics import OUTPUT_TOPICS, Topic
from stream_rater.jit.array_types import IntArray, StructuredArray
from stream_rater.jit.decorators import kernel
from stream_rater.kafka.client.connections import open_consumer
from stream_rater.kafka.client.partition_reader import get_offset_range, read_offset_range
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.topics import require_topics
from stream_rater.ledger.checkpoint import Checkpoint
from stream_rater.ledger.interfaces import LedgerReader
from stream_rater.ledger.kafka_storage import KafkaLedgerReader
from stream_rater.ledger.records import LedgerError
from stream_rater.ledger.recovery import read_validated_checkpoint, recover_shard
from stream_rater.progress import ProgressCallback

MAX_REPORTED_AUDIT_ERRORS = 10
_ROUNDING_TOLERANCE = 0.51 * 10**-RATING_DECIMALS
"""Half a unit in the last decimal of a published rating, plus a margin."""

_PLAYER_DTYPE = np.dtype(
    [
        ("replayed_version", "i8"),
        ("replayed_rating", "f8"),
        ("is_fully_published", "?"),  # False if the checkpoint has a `partial_publish`.
        ("published_version", "i8"),  # Of the latest change read so far, or 0.
        ("published_rating", "f8"),
    ]
)
_CHANGE_DTYPE = np.dtype(
    [("version", "i8"), ("before", "f8"), ("after", "f8"), ("precedes_checkpoint", "?")]
)

# The error codes of a rating change. A valid change has the code 0.
_VERSION_GAP = 1
_BEFORE_MISMATCH = 2
_NOT_IN_LEDGER = 3
_RATING_MISMATCH = 4
_ERROR_MESSAGES = {
    _VERSION_GAP: "does not follow the previous version",
    _BEFORE_MISMATCH: "has a `before` that differs from the previous `after`",
    _NOT_IN_LEDGER: "is not in the ledger",
    _RATING_MISMATCH: "has a different rating in the replay",
}
_DUPLICATE_REMEDIES = {
    CorrectionStatus.NOT_VOIDED: "void it, then rebuild the pool",
    CorrectionStatus.NOT_REBUILT: "it is voided, but counts until you rebuild the pool",
}

_decode_change = msgspec.json.Decoder(RatingChanged).decode


class AuditResult(NamedTuple):
    summary: str
    """What was verified. It holds only if there are no `errors`."""
    errors: list[str]
    warnings: list[str]


async def audit_ratings(cluster: ClusterConfig, progress: ProgressCallback) -> AuditResult:
    """Replay every ledger partition, and verify all retained rating changes against the result."""
    # An output tail is read from every output topic.
    topics = await require_topics(cluster, [Topic.LEDGER, *OUTPUT_TOPICS])
    partition_count = topics[Topic.LEDGER].partition_count
    output_partitions = topics[Topic.CHANGES].topic_partitions
    state = AuditState()
    async with (
        open_consumer(cluster, isolation_level="read_uncommitted") as uncommitted_consumer,
        # An earlier release may have left aborted changes.
        open_consumer(cluster) as committed_consumer,
    ):
        readers = [
            KafkaLedgerReader(cluster, uncommitted_consumer, partition)
            for partition in range(partition_count)
        ]
        offsets_before_checkpoints = await committed_consumer.end_offsets(output_partitions)
        checkpoints = [
            await read_validated_checkpoint(reader, partition_count) for reader in readers
        ]
        offsets_after_checkpoints = {
            output: (await get_offset_range(uncommitted_consumer, output)).end
            for output in output_partitions
        }
        for partition, (reader, checkpoint) in enumerate(zip(readers, checkpoints, strict=True)):
            progress("replaying the ledger", partition, partition_count)
            try:
                state.add_replayed_shard(
                    await _replay_partition(reader, checkpoint, partition, state),
                    is_fully_published=not checkpoint.partial_publish,
                )
            except LedgerError as error:
                return AuditResult("", [f"partition {partition} cannot be replayed: {error}"], [])
        for index, output in enumerate(output_partitions):
            progress("reading the rating changes", index, len(output_partitions))
            # Retention may have advanced the start offset during the replay.
            start_offset = (await get_offset_range(committed_consumer, output)).start
            async for records in read_offset_range(
                committed_consumer, output, start_offset, offsets_after_checkpoints[output]
            ):
                values = [record.value for record in records]
                split_index = sum(
                    record.offset < offsets_before_checkpoints[output] for record in records
                )
                state.check_published_changes(values[:split_index], precedes_checkpoint=True)
                state.check_published_changes(values[split_index:], precedes_checkpoint=False)
    return state.build_result()


async def _replay_partition(
    reader: LedgerReader, checkpoint: Checkpoint, partition: int, state: AuditState
) -> Shard:
    """Return the shard at `checkpoint`, replayed from offset 0 if possible.

    If only a snapshot reproduces the published state, loads it and adds a warning to `state`.
    """
    if (await reader.get_ledger_offsets()).start:
        cause = "the ledger is trimmed"
    else:
        full_replay = replace(checkpoint, snapshots=())
        applier = (await recover_shard(reader, full_replay, state.check_replayed_result)).applier
        if applier.position == checkpoint.position or not checkpoint.snapshots:
            return applier.shard
        cause = "earlier games were rated with another algorithm version"
        del applier  # Free this shard before another one is recovered.
    state.warnings.append(f"partition {partition} is replayed only from its snapshot: {cause}")
    return (await recover_shard(reader, checkpoint)).applier.shard


class AuditState:
    """Each player's replayed state and latest published change, and the errors found so far."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._errors: list[str] = []
        self._error_count = 0
        """Includes the errors beyond `MAX_REPORTED_AUDIT_ERRORS`, which `_errors` omits."""
        self._change_count = 0
        self._players = np.zeros(0, _PLAYER_DTYPE)
        self._player_index = StringIndex()
        """Maps the JSON array `[pool, player]` to a row of `_players`."""
        self._duplicates = DuplicateRatings()

    async def check_replayed_result(self, result: ApplyResult, shard: Shard) -> None:
        """Record the games and commands of a micro-batch that the replay has applied to `shard`."""
        self._duplicates.add_replayed_result(result, shard)

    def add_replayed_shard(self, shard: Shard, is_fully_published: bool) -> None:
        """Record the expected version and rating of every player in `shard`.

        `is_fully_published` is False if some of the shard's changes may not be published yet.
        """
        for pool in shard.pools.values():
            self._duplicates.voided_games[pool.name] = pool.exclusions.voided_games
            self._add_replayed_pool(pool.name, PublishedRatings.from_pool(pool), is_fully_published)
        for name, deleted_pool in shard.deleted_pools.items():
            self._add_replayed_pool(name, deleted_pool.published_ratings, is_fully_published)

    def _add_replayed_pool(
        self, pool_name: str, replayed: PublishedRatings, is_fully_published: bool
    ) -> None:
        rows = self._get_or_insert_rows([(pool_name, player) for player in replayed.player_ids])
        self._players["replayed_version"][rows] = replayed.versions
        self._players["replayed_rating"][rows] = replayed.ratings
        self._players["is_fully_published"][rows] = is_fully_published

    def check_published_changes(
        self, values: Sequence[bytes | None], precedes_checkpoint: bool
    ) -> None:
        """Verify the record `values`, which must be in offset order.

        `precedes_checkpoint` means that they were published before the checkpoints were read, so
        the replay must include them.
        """
        changes, rejections = decode_events(values, _decode_change)
        self._record_errors(
            len(rejections),
            (f"record is not a rating change: {rejection.message}" for rejection in rejections),
        )
        rows = self._get_or_insert_rows([(change.pool, change.player) for change in changes])
        change_array = np.array(
            [
                (change.version, change.before, change.after, precedes_checkpoint)
                for change in changes
            ],
            _CHANGE_DTYPE,
        )
        error_codes = np.zeros(len(changes), np.int64)
        _validate_changes(self._players, rows, change_array, error_codes)
        # A change that was published twice is a version error, and not a game that was rated twice.
        self._duplicates.add_published_changes(compress(changes, error_codes != _VERSION_GAP))
        invalid_indices = error_codes.nonzero()[0]
        self._change_count += len(changes)
        self._record_errors(
            len(invalid_indices),
            (
                f"{self._describe_player(rows[index])}: version {changes[index].version} "
                f"{_ERROR_MESSAGES[error_codes[index]]}"
                for index in invalid_indices
            ),
        )

    def build_result(self) -> AuditResult:
        """Report missing last changes and games rated twice; return the result. Call it once."""
        players = self._players[: self._player_index.string_count]
        replayed_versions = players["replayed_version"]
        published_versions = players["published_version"]
        lacks_last_change = players["is_fully_published"] & (published_versions < replayed_versions)
        incomplete_rows = (lacks_last_change & (published_versions > 0)).nonzero()[0]
        self._record_errors(
            len(incomplete_rows),
            (
                f"{self._describe_player(row)}: "
                f"version {replayed_versions[row]} was never published"
                for row in incomplete_rows
            ),
        )
        self._report_duplicates()
        if absent_count := int(lacks_last_change.sum()) - len(incomplete_rows):
            self.warnings.append(
                f"{absent_count:,} players have no change on the topic: their changes have "
                "expired, or were published under an earlier topic prefix"
            )
        if omitted_count := self._error_count - len(self._errors):
            self._errors.append(f"and {omitted_count:,} more errors")
        compared_count = ((replayed_versions > 0) & (published_versions > 0)).sum()
        summary = (
            f"{self._change_count:,} changes are consecutive, "
            f"and the ratings of {compared_count:,} players equal the replay's"
        )
        return AuditResult(summary, self._errors, self.warnings)

    def _report_duplicates(self) -> None:
        errors, unverified_games = [], []
        for pool, game_id, status in self._duplicates.list_games():
            game = f"game {game_id!r} of pool {pool!r}"
            if status is CorrectionStatus.UNVERIFIED:
                unverified_games.append(game)
            else:
                errors.append(f"{game} was rated more than once; {_DUPLICATE_REMEDIES[status]}")
        self._record_errors(len(errors), iter(errors))
        if unverified_games:
            self.warnings.append(
                f"games rated more than once and voided: {len(unverified_games):,}, such as "
                f"{unverified_games[0]}; they still count unless the void preceded the pool's "
                "last rebuild, which is not in the replay"
            )

    def _get_or_insert_rows(self, keys: list[tuple[str, str]]) -> IntArray:
        """Return the row of each `(pool, player)` in `keys`, adding rows for new players."""
        encoded_keys = StringArray.from_bytes(list(map(msgspec.json.encode, keys)))
        rows = self._player_index.get_or_insert(encoded_keys)
        self._players = ensure_capacity(self._players, self._player_index.string_count)
        return rows

    def _describe_player(self, row: int) -> str:
        pool, player = msgspec.json.decode(self._player_index.strings.get_string(row))
        return f"player {player!r} of pool {pool!r}"

    def _record_errors(self, error_count: int, messages: Iterator[str]) -> None:
        """Count `error_count` errors, and keep their `messages` up to the reporting limit."""
        self._error_count += error_count
        self._errors += islice(messages, MAX_REPORTED_AUDIT_ERRORS - len(self._errors))


@kernel
def _validate_changes(
    players: StructuredArray, rows: IntArray, changes: StructuredArray, error_codes: IntArray
) -> None:
    """Set the error code of each invalid change, and update the published state in `players`.

    A `before` of NaN, which is null in the event, declares a discontinuity and is valid. It is
    therefore compared with `abs(...) > 0`, which unlike `!=` is false for NaN.
    """
    for index in range(len(rows)):
        player, change = players[rows[index]], changes[index]
        if player.published_version and change.version != player.published_version + 1:
            error_codes[index] = _VERSION_GAP
        elif player.published_version and abs(change.before - player.published_rating) > 0:
            error_codes[index] = _BEFORE_MISMATCH
        elif change.precedes_checkpoint and change.version > player.replayed_version:
            error_codes[index] = _NOT_IN_LEDGER
        elif (
            change.version == player.replayed_version
            and abs(change.after - player.replayed_rating) > _ROUNDING_TOLERANCE
        ):
            error_codes[index] = _RATING_MISMATCH
        player.published_version, player.published_rating = change.version, change.after
