"""The query for the status and the rating changes of one game."""

from datetime import datetime
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.pool.players import FIXED_POINT_SCALE
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.pool.recent_games import REMOVED_PLAYER_ROW
from stream_rater.engine.queries.parameters import PoolQuery
from stream_rater.events.commands import Name
from stream_rater.events.rejection import Reason
from stream_rater.events.timestamps import to_datetime

type GameStatusName = Literal["not_seen", "rated", "unrated", "voided", "rejected"]
_STATUS_NAMES: dict[int, GameStatusName] = {
    GameStatus.RATED: "rated",
    GameStatus.UNRATED: "unrated",
    GameStatus.VOIDED: "voided",
}


class GameQuery(PoolQuery, kw_only=True):
    game_id: Name


class GameRejection(NamedTuple):
    """The cause in a game's dead letter."""

    reason: Reason
    message: str


# The class name is a public OpenAPI component name.
class Payment(Struct):
    """One player's rating change in a game."""

    player: str
    before: float
    after: float


class Game(Struct):
    pool: str
    game_id: str
    status: GameStatusName
    finished_at: datetime | None
    changes: Annotated[
        list[Payment], Meta(description="The original rating changes, even of a voided game.")
    ]
    remembered_since: Annotated[
        datetime | None,
        Meta(
            description="The start of the deduplication window. A game that finished up to this "
            "time has no `finished_at` and no `changes`. A much older one can be `not_seen` or "
            "`rejected` although it was rated."
        ),
    ]
    reason: Annotated[
        Reason | None, Meta(description="The dead letter reason if `status` is `rejected`.")
    ] = None
    message: Annotated[
        str | None, Meta(description="A description of the cause if `status` is `rejected`.")
    ] = None


def query_game(pool: Pool, query: GameQuery, rejection: GameRejection | None = None) -> Game:
    """Return the game's status. Its latest `rejection` applies only if `pool` lacks the game."""
    game = _find_game(pool, query.game_id)
    if rejection and game.status == "not_seen":
        game.status, game.reason, game.message = "rejected", rejection.reason, rejection.message
    return game


def _find_game(pool: Pool, game_id: str) -> Game:
    """Look up a game in the deduplication window, then among the voided ids and fingerprints."""
    recent_games = pool.recent_games
    id_hashes = StringArray.from_strings([game_id]).compute_hashes()
    horizon = recent_games.eviction_horizon
    window_start = to_datetime(horizon) if horizon > np.iinfo(np.int64).min else None
    if (game_index := recent_games.find_games(id_hashes)[0]) < 0:
        id_hash = id_hashes[0]
        is_voided = id_hash in pool.exclusions.voided_games
        evicted_status = GameStatus.VOIDED if is_voided else recent_games.find_status(id_hash)
        status = "not_seen" if evicted_status is None else _STATUS_NAMES[evicted_status]
        return Game(pool.name, game_id, status, None, [], window_start)
    game = recent_games.games[game_index]
    # `verdict` is the stored name of the game's status.
    status, finished_at = _STATUS_NAMES[game["verdict"]], to_datetime(game["finished_at"])
    changes = _list_rating_changes(pool, game_index)
    return Game(pool.name, game_id, status, finished_at, changes, window_start)


def _list_rating_changes(pool: Pool, game_index: int) -> list[Payment]:
    deltas = pool.recent_games.get_game_rating_deltas(game_index)
    deltas = deltas[deltas["row"] != REMOVED_PLAYER_ROW]
    player_ids = pool.player_index.strings.take(deltas["row"].astype(np.int64)).to_strings()
    before, after = ((deltas[field] / FIXED_POINT_SCALE).tolist() for field in ("before", "after"))
    return list(map(Payment, player_ids, before, after, strict=True))
