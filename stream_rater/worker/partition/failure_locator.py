"""Finds the pool and the game, command, tick or configuration that makes a micro-batch fail."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.engine.entries import CommandEntry, LedgerEntry, TickEntry
from stream_rater.engine.shard import Shard
from stream_rater.errors import RESOURCE_ERRORS
from stream_rater.events.commands import ResumePool, get_command_type
from stream_rater.kafka.topics import MetadataByTopic
from stream_rater.ledger.checkpoint import Halt
from stream_rater.ledger.halts import HaltLog, MicroBatch, iterate_game_locations
from stream_rater.ledger.records import decode_entry
from stream_rater.worker.partition.output_splitter import OutputEncodingError, validate_output

MAX_ERROR_LENGTH = 200
"""The characters of an exception's `repr` that the checkpoint stores."""


class _Candidate(NamedTuple):
    """A part of a micro-batch that affects only the pool `pool_name`."""

    shard: Shard
    entry: LedgerEntry
    pool_name: str
    description: str
    game_index: int = 0
    """The index in the micro-batch of the entry's first game."""


def locate_failure(
    shard: Shard,
    halt_log: HaltLog,
    micro_batch: MicroBatch,
    groups_games_by_pool: bool,
    topics: MetadataByTopic,
) -> Halt | None:
    """Apply and encode `micro_batch` in parts, and return a halt at the first part that raises.

    Returns None if none does. A part is one game, or with `groups_games_by_pool` all games of one
    pool, which finds a failure that depends on the batching. The caller must discard `shard`.
    """
    records = micro_batch.records
    if records[0].has_games:
        candidates = _split_games(shard, halt_log, micro_batch, groups_games_by_pool)
    else:
        candidates = _split_control_entry(shard, halt_log.select_entry(micro_batch, None))
    for candidate in candidates:
        try:
            validate_output(candidate.shard.apply_entry(candidate.entry), topics)
        except RESOURCE_ERRORS:
            raise
        except Exception as error:
            cause = error.__cause__ if isinstance(error, OutputEncodingError) else error
            locations = islice(iterate_game_locations(records), candidate.game_index, None)
            offset, game_index = next(locations, (records[0].offset, 0))
            return Halt(
                pool=candidate.pool_name,
                offset=offset,
                game_index=game_index,
                entry=candidate.description,
                error=repr(cause)[:MAX_ERROR_LENGTH],
                can_retry=isinstance(candidate.entry, GameBatch | CommandEntry),
            )
    return None


def _split_games(
    shard: Shard, halt_log: HaltLog, micro_batch: MicroBatch, groups_games_by_pool: bool
) -> Iterator[_Candidate]:
    games = decode_entry(micro_batch.records, None)
    assert isinstance(games, GameBatch)
    pool_names = games.pool_names.to_strings()
    groups: dict[str | int, list[int]] = {}
    for index in halt_log.select_game_indices(games, micro_batch).tolist():
        groups.setdefault(pool_names[index] if groups_games_by_pool else index, []).append(index)
    for indices in groups.values():
        index = indices[0]
        description = f"game {games.game_ids.get_string(index)!r}"
        yield _Candidate(
            shard, games.take(np.array(indices)), pool_names[index], description, index
        )


def _split_control_entry(shard: Shard, entry: LedgerEntry | None) -> Iterator[_Candidate]:
    if isinstance(entry, CommandEntry):
        command = entry.command
        if not isinstance(command, ResumePool):  # A halt cannot defer it.
            description = f"`{get_command_type(command)}` command {command.command_id!r}"
            yield _Candidate(shard, entry, str(command.pool), description)
    elif entry:
        description = "the tick" if isinstance(entry, TickEntry) else "the new settings"
        for pool in shard.pools.values():
            single_pool_shard = Shard(shard.configuration)
            single_pool_shard.add_pool(pool)
            yield _Candidate(single_pool_shard, entry, pool.name, description)
