"""The tombstone of a deleted pool, from which a later pool of the same name starts."""

import msgspec
import numpy as np

from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.pool.batch_context import GameStatus
from stream_rater.engine.pool.command_results import CommandResults
from stream_rater.engine.pool.fingerprints import (
    FINGERPRINT_DTYPE,
    MIN_TIMESTAMP,
    NO_VERDICT,
    GameFingerprints,
)
from stream_rater.engine.pool.pool import Pool
from stream_rater.jit.array_types import IntArray, StructuredArray


class PublishedRatings(msgspec.Struct, array_like=True):
    """Each player's last rating change, as parallel lists. The field order is stored."""

    player_ids: list[str] = []
    versions: list[int] = []
    ratings: list[float] = []

    @staticmethod
    def from_pool(pool: Pool) -> PublishedRatings:
        return PublishedRatings(
            pool.player_index.strings.to_strings(),
            pool.players["version"].tolist(),
            pool.players["rating"].tolist(),
        )


class DeletedPool(msgspec.Struct, array_like=True):
    """What keeps output and input exactly-once across a deletion. The field order is stored."""

    encoded_ratings: bytes = msgspec.msgpack.encode(PublishedRatings())
    """The `PublishedRatings`, from which a returning player's changes continue."""
    eviction_horizon: int = MIN_TIMESTAMP
    """The `finished_at` of the newest game. An older game may be a duplicate."""
    command_records: dict[bytes, bytes] = {}
    """The state of `CommandResults`, so that a duplicate command is not applied again."""
    pinned_fingerprints: bytes = b""
    """The `FINGERPRINT_DTYPE` rows of the games with `rate_if_late`, which no horizon stops."""

    @staticmethod
    def from_pool(pool: Pool) -> DeletedPool:
        recent_games = pool.recent_games
        return DeletedPool(
            msgspec.msgpack.encode(PublishedRatings.from_pool(pool)),
            int(recent_games.games["finished_at"].max(initial=recent_games.eviction_horizon)),
            pool.command_results.records_by_id,
            recent_games.pinned_fingerprints.tobytes(),
        )

    @property
    def published_ratings(self) -> PublishedRatings:
        return msgspec.msgpack.decode(self.encoded_ratings, type=PublishedRatings)

    @property
    def command_results(self) -> CommandResults:
        """A view of `command_records`."""
        return CommandResults(self.command_records)

    def classify_earlier_games(
        self, game_headers: StructuredArray, game_indices: IntArray
    ) -> IntArray:
        """Set the status of those games at `game_indices` that this pool may have rated.

        They must not create the pool again. Returns `game_indices` from the first other game on.
        """
        headers = game_headers[game_indices]
        fingerprints = GameFingerprints(self.eviction_horizon)
        fingerprints.pin_fingerprints(self._decode_pinned_fingerprints())
        matches = fingerprints.find_fingerprints(headers["game_id_hash"], game_indices[:0])
        is_pinned = matches["verdict"] != NO_VERDICT
        is_late = (headers["finished_at"] <= self.eviction_horizon) & ~headers["rate_if_late"]
        game_headers["status"][game_indices] = np.select(
            [is_pinned & (matches["content"] == headers["content_hash"]), is_pinned, is_late],
            [GameStatus.REPEATED, GameStatus.CONFLICT, GameStatus.TOO_LATE],
            headers["status"],
        )
        successor_indices: IntArray = game_indices[np.logical_or.accumulate(~(is_pinned | is_late))]
        return successor_indices

    def initialize_pool(self, pool: Pool) -> None:
        """Make the new, empty `pool` the successor of this one. Its players are all forgotten."""
        published = self.published_ratings
        pool.add_players(StringArray.from_strings(published.player_ids))
        pool.players["version"], pool.players["rating"] = published.versions, published.ratings
        pool.players["forgotten"] = True
        pool.command_results = self.command_results
        self.exclude_earlier_games(pool)
        pool.recent_games.pin_fingerprints(self._decode_pinned_fingerprints())

    def exclude_earlier_games(self, pool: Pool) -> None:
        """Make the empty `pool` reject as too late any game that this one may have rated."""
        pool.recent_games.set_eviction_horizon(self.eviction_horizon)

    def _decode_pinned_fingerprints(self) -> StructuredArray:
        return np.frombuffer(self.pinned_fingerprints, FINGERPRINT_DTYPE).copy()
