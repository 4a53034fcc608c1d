"""Compiles or loads the kernels at startup, so that their first use does not block the worker."""

from datetime import UTC, datetime

import msgspec
import numpy as np

from stream_rater.batches.game_decoder import decode_games
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.calibration.k_factor import find_best_k_factor
from stream_rater.engine.config.settings import Configuration, PoolSettings
from stream_rater.engine.entries import CommandEntry, TickEntry
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.queries.games import GameQuery, query_game
from stream_rater.engine.queries.matchmaking import MatchmakingQuery, query_matchmaking_window
from stream_rater.engine.queries.players import get_leaderboard_index
from stream_rater.engine.queries.prediction import PlayersPredictionQuery, query_players_prediction
from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import serialize_shard
from stream_rater.events.commands import Command
from stream_rater.kafka.config import Compression
from stream_rater.kafka.producer.partitioner import compute_partitions
from stream_rater.kafka.producer.producer_state import ProducerSequence
from stream_rater.kafka.producer.record_batch import (
    compute_record_byte_offsets,
    encode_column_batch,
)
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import Recalculation
from stream_rater.ledger.records import LedgerRecord, encode_entry

_GAME_COUNT = 40
_FIRST_GAME_TIME = datetime(2026, 1, 1, tzinfo=UTC)


def warm_up_kernels() -> None:
    """Run sample games, corrections and queries through a temporary pool.

    The pool runs every model, and its deduplication window (`remembered_games`) is small enough to
    evict games.
    """
    defaults = PoolSettings()
    settings = msgspec.structs.replace(defaults, shadows=tuple(defaults.models), remembered_games=2)
    applier = LedgerApplier(1, Shard(Configuration(defaults=settings)))
    for index in range(_GAME_COUNT):
        game = {"game_id": index, "players": [index, -1], "result": "1-0"}
        game["finished_at"] = _FIRST_GAME_TIME.timestamp() + index
        if index % 2:  # A game with `shares` uses the team kernels instead of the duel kernels.
            game["shares"] = {"-1": 0.5}
        if index >= _GAME_COUNT - 6:  # From these on, the pool uses only the kernel for features.
            game["context"], game["attributes"] = {"map": "a"}, {"-1": {"role": "a"}}
            game["stats"] = {"-1": {"score": index}}
        game["rate_if_late"] = index == 0
        # `take` selects the only game. It is called to load its kernels, which ingestion uses.
        games = decode_games([msgspec.json.encode(game)]).games.take(np.arange(1))
        record = LedgerRecord(index, 0, encode_entry(games, 1))
        changes = applier.apply_records([record]).change_batches[0]
    # Only the argument types matter for loading a kernel, so the values are placeholders.
    keys, values, indices = changes.get_record_keys(), changes.encode_json(), np.arange(0)
    compute_record_byte_offsets(keys, values, indices)
    encode_column_batch(keys, values, indices, 0, None, Compression.NONE, ProducerSequence(0, 0, 0))
    compute_partitions(StringArray.from_strings(["pool"]), 1)
    find_best_k_factor(1.0, 0.0, 1.0, 0.25, 0.25, np.ones(1))
    _warm_up_corrections(applier.shard)
    applier.shard.apply_entry(games)
    applier.shard.apply_entry(TickEntry(0))
    applier.recalculate_ratings(Recalculation(0, 0, 0))
    serialize_shard(applier.shard)
    _warm_up_queries(applier.shard.pools["default"], "-1")


def _warm_up_corrections(shard: Shard) -> None:
    """Apply a `set` and a `void` command, which together call every kernel of the corrections."""
    common_fields = {"pool": "default", "asked_by": "worker", "why": "warm-up"}
    for fields in (
        {"type": "set", "player": 0, "rating": 0},
        {"type": "void", "game_ids": [_GAME_COUNT - 1]},
    ):
        command = common_fields | fields | {"command_id": fields["type"]}
        shard.apply_entry(CommandEntry(msgspec.convert(command, Command), 0))


def _warm_up_queries(pool: Pool, player_id: str) -> None:
    pool.recent_games.find_status(np.uint64(0))
    get_leaderboard_index(pool).update_players(pool.players, np.arange(1))
    # "?" is an id that the pool does not have.
    query_game(pool, GameQuery(pool=pool.name, game_id="?"))
    query_matchmaking_window(
        pool, MatchmakingQuery(pool=pool.name, player=player_id), _FIRST_GAME_TIME
    )
    query_players_prediction(
        pool, PlayersPredictionQuery(pool=pool.name, player=[player_id, "?"]), _FIRST_GAME_TIME
    )
    for model in pool.models.values():
        model.compute_newcomer_deviation()
