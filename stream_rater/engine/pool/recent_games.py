"""A pool's deduplication window, which ensures in bounded memory that each game is rated once.

The window holds the newest games by `finished_at`, with their rating deltas. An evicted game leaves
a fingerprint (see `fingerprints`). A game that is in neither, and is no newer than the newest
dropped fingerprint, may be a duplicate, so it is rejected as too late, unless it has
`rate_if_late`. `window_size` is the pool's setting `remembered_games`.

The window is full above `EVICTION_THRESHOLD_FACTOR * window_size` games, or at its participant
limit. Eviction runs just before the next game is classified, whatever the batch boundaries.
"""

import numpy as np

from stream_rater.columnar.allocation import ensure_capacity
from stream_rater.columnar.hash_index import (
    build_hash_index,
    ensure_index_capacity,
    find_slot,
    get_initial_slot,
    get_slot_row,
    rebuild_hash_index,
    set_slot,
)
from stream_rater.columnar.ragged import offsets_to_lengths, take_lists
from stream_rater.engine.pool.batch_context import GameStatus, get_participant_indices
from stream_rater.engine.pool.fingerprints import (
    FINGERPRINT_DTYPE,
    MIN_TIMESTAMP,
    NO_VERDICT,
    GameFingerprints,
)
from stream_rater.jit.array_types import HashArray, IntArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_function, kernel
from stream_rater.jit.intrinsics import PREFETCH_DISTANCE, prefetch_row

EVICTION_THRESHOLD_FACTOR = 1.25
"""Eviction rewrites the tables, so it starts only above this multiple of `window_size` games."""
PARTICIPANT_BUDGET_PER_GAME = 10
"""The window's participant limit is this multiple of its game limit, which bounds its memory."""

# The field names of the three dtypes are stored in snapshots and rebuilds, so they cannot change.
# In those names, a "payment" is a rating delta.
RECENT_GAME_DTYPE = np.dtype(
    [
        ("key", "<u8"),  # the hash of the game id
        ("finished_at", "<i8"),
        ("content", "<u4"),  # the game header's `content_hash`
        ("first_payment", "<u4"),  # the index of the game's first rating delta
        ("verdict", "u1"),  # a `GameStatus`
    ]
)
RATING_DELTA_DTYPE = np.dtype(
    [
        ("row", "<i4"),  # the player's row in `Pool.players`
        ("before", "<i4"),  # in hundredths of a point
        ("after", "<i4"),
    ]
)
_TOTALS_DTYPE = np.dtype(
    [
        ("games", "<i8"),  # the number of games in the window
        ("payments", "<i8"),  # the number of rating deltas
        ("horizon", "<i8"),  # `RecentGames.eviction_horizon`
    ]
)
REMOVED_PLAYER_ROW = -1
"""The `row` of a rating delta whose player has been removed by a `forget` command."""
_MAX_TIMESTAMP = int(np.iinfo(np.int64).max)
_NO_FINGERPRINTS = np.zeros(0, FINGERPRINT_DTYPE)


class RecentGames:
    """The games in the deduplication window and their rating deltas, indexed by game id hash."""

    def __init__(self) -> None:
        self.keeps_fingerprints = False
        """Set by the shard. A rebuilt pool needs none, because it receives no duplicates."""
        self._fingerprints: GameFingerprints | None = None
        """None until a game needs a fingerprint."""
        self._totals = np.array([(0, 0, MIN_TIMESTAMP)], _TOTALS_DTYPE)
        self._games = np.zeros(0, RECENT_GAME_DTYPE)
        self._rating_deltas = np.zeros(0, RATING_DELTA_DTYPE)
        self._slots = build_hash_index(np.zeros(0, np.uint64))

    @property
    def games(self) -> StructuredArray:
        """The games in the window, in order of arrival."""
        return self._games[: self._totals.item()[0]]

    @property
    def rating_deltas(self) -> StructuredArray:
        """One row for each participant of each game that was rated, even if it was voided later."""
        return self._rating_deltas[: self._totals.item()[1]]

    @property
    def eviction_horizon(self) -> int:
        """The `finished_at` of the newest evicted game, or the minimum int64 if there is none."""
        return int(self._totals.item()[2])

    @property
    def pinned_fingerprints(self) -> StructuredArray:
        """The fingerprints of the games that have had `rate_if_late`."""
        return self._fingerprints.pinned_fingerprints if self._fingerprints else _NO_FINGERPRINTS

    def set_eviction_horizon(self, finished_at: int) -> None:
        """Make this empty window reject as too late the games up to `finished_at`."""
        self._totals["horizon"] = finished_at

    def get_delta_offsets(self) -> IntArray:
        """Return the offset of each game in `rating_deltas`, followed by the end offset."""
        return compute_delta_offsets(self.games, len(self.rating_deltas))

    def find_games(self, game_id_hashes: HashArray) -> IntArray:
        """Return the index in `games` of each of `game_id_hashes`, or -1 if it is absent."""
        game_indices = np.empty(len(game_id_hashes), np.int64)
        _find_game_indices(self._games, self._slots, game_id_hashes, game_indices)
        return game_indices

    def find_status(self, game_id_hash: np.uint64) -> GameStatus | None:
        """Return the status in the window or in the game's fingerprint, or None if it has neither.

        A fingerprint's status does not reflect a later `void` command.
        """
        verdict = self._find_fingerprints(np.array([game_id_hash]))["verdict"].item()
        return None if verdict == NO_VERDICT else GameStatus(verdict)

    def take_rating_deltas(self, game_indices: IntArray) -> StructuredArray:
        """Return a copy of the rating deltas of `games[game_indices]`, with no scan of `games`."""
        starts, next_indices = self.games["first_payment"], game_indices + 1
        stops = np.full(len(game_indices), len(self.rating_deltas))
        has_next = next_indices < len(starts)
        stops[has_next] = starts[next_indices[has_next]]
        # In the alternating starts and stops, each even-numbered list is one game's.
        bounds = np.column_stack([starts[game_indices], stops]).ravel()
        return self.rating_deltas.take(take_lists(bounds, np.arange(0, len(bounds), 2))[1])

    def get_game_rating_deltas(self, game_index: int) -> StructuredArray:
        """Return a view of the rating deltas of `games[game_index]`, in constant time."""
        # The last game has no next offset, so its `stop` is None.
        start, stop, *_ = *self.games["first_payment"][game_index : game_index + 2], None
        return self.rating_deltas[start:stop]

    def find_player_games(self, player_row: int) -> IntArray:
        """Return the indices in `games` of those that have a rating delta for `player_row`."""
        delta_indices = np.flatnonzero(self.rating_deltas["row"] == player_row)
        return self.get_delta_offsets().searchsorted(delta_indices, "right") - 1

    def remove_player(self, player_row: int) -> None:
        """Overwrite every rating delta of `player_row` with `REMOVED_PLAYER_ROW` and zeros."""
        self.rating_deltas[self.rating_deltas["row"] == player_row] = REMOVED_PLAYER_ROW, 0, 0

    def classify_and_insert(
        self, game_headers: StructuredArray, game_indices: IntArray, window_size: int
    ) -> tuple[int, IntArray, IntArray, StructuredArray]:
        """Set the status of the games at `game_indices`, and insert those that are accepted.

        Stops after the game that fills the window; the next call evicts down to `window_size`.
        Returns the number of classified games, the indices of those to rate, the indices of their
        participants, and a view with one rating delta per participant for the caller to fill in.
        """
        max_game_count = int(window_size * EVICTION_THRESHOLD_FACTOR) + 1
        max_delta_count = max_game_count * PARTICIPANT_BUDGET_PER_GAME
        if len(self.games) >= max_game_count or len(self.rating_deltas) >= max_delta_count:
            self._evict_oldest_games(window_size)
        game_count, delta_count, horizon = self._totals.item()
        participant_count, min_finished_at, has_rate_if_late = _summarize_games(
            game_headers, game_indices
        )
        matches = _NO_FINGERPRINTS
        if fingerprints := self._fingerprints:
            # A retry keeps its `finished_at`, so a game after `horizon` has no evicted original.
            # The newest `window_size` games must also detect a conflict with a later timestamp.
            max_finished_at = _MAX_TIMESTAMP if fingerprints.is_window_short else horizon
            if min_finished_at <= max_finished_at:
                matches = fingerprints.match_games(game_headers.take(game_indices), max_finished_at)
            elif len(fingerprints.pinned_fingerprints):
                keys = game_headers["game_id_hash"][game_indices]
                matches = fingerprints.find_fingerprints(keys, game_indices[:0])
            horizon = min(horizon, fingerprints.horizon)
        rated_indices = np.empty_like(game_indices)
        participant_indices = np.empty(participant_count, np.int64)
        self._games = ensure_capacity(self._games, game_count + len(game_indices))
        self._rating_deltas = ensure_capacity(self._rating_deltas, delta_count + participant_count)
        self._slots = ensure_index_capacity(self._slots, game_count + len(game_indices))
        classified_count, rated_count = _classify_and_insert_games(
            self._games, self._slots, self._totals, max_game_count, max_delta_count, horizon,
            matches, game_headers, game_indices, rated_indices, participant_indices,
        )  # fmt: skip
        if has_rate_if_late and self.keeps_fingerprints:
            self._pin_games(game_headers[game_indices[:classified_count]])
        new_deltas = self.rating_deltas[delta_count:]
        return (
            classified_count,
            rated_indices[:rated_count],
            participant_indices[: len(new_deltas)],
            new_deltas,
        )

    def _pin_games(self, game_headers: StructuredArray) -> None:
        """Pin the ids of the classified games in `game_headers` that have `rate_if_late`.

        That includes a duplicate or a conflict, which would be rated when it is consumed again
        after the original's fingerprint has been dropped.
        """
        keys = game_headers["game_id_hash"][game_headers["rate_if_late"]]
        self.pin_fingerprints(self._find_fingerprints(keys))

    def pin_fingerprints(self, fingerprints: StructuredArray) -> None:
        """Treat the ids of `fingerprints` as known permanently."""
        if len(fingerprints):
            self._get_or_create_fingerprints().pin_fingerprints(fingerprints)

    def _find_fingerprints(self, keys: HashArray) -> StructuredArray:
        """Return the fingerprint of each of `keys`, whether its game is in the window or not."""
        game_indices = self.find_games(keys)
        is_in_window = game_indices >= 0
        fingerprints = self._fingerprints or GameFingerprints(MIN_TIMESTAMP)
        matches = fingerprints.find_fingerprints(keys, np.flatnonzero(~is_in_window))
        for field in ("content", "verdict"):
            matches[field][is_in_window] = self.games[field][game_indices[is_in_window]]
        return matches

    def _get_or_create_fingerprints(self) -> GameFingerprints:
        self._fingerprints = self._fingerprints or GameFingerprints(self.eviction_horizon)
        return self._fingerprints

    def _store_fingerprints(
        self, evicted_indices: IntArray, kept_count: int, window_size: int
    ) -> None:
        """Store the fingerprints of `games[evicted_indices]`, which are sorted by `finished_at`."""
        if self.keeps_fingerprints:
            fingerprints = self._get_or_create_fingerprints()
            fingerprints.add_evicted_games(self.games.take(evicted_indices), window_size)
            fingerprints.is_window_short = kept_count < window_size

    def prepare_replacement(self, replacement: RecentGames, window_size: int) -> None:
        """Store the fingerprints of the games that the rebuilt window `replacement` has evicted."""
        if replacement.eviction_horizon > MIN_TIMESTAMP:
            indices = np.flatnonzero(replacement.find_games(self.games["key"].copy()) < 0)
            oldest_first = self.games["finished_at"][indices].argsort(kind="stable")
            self._store_fingerprints(indices[oldest_first], len(replacement.games), window_size)

    def _evict_oldest_games(self, window_size: int) -> None:
        """Keep only the newest games that fit `window_size` and its participant budget."""
        games, delta_offsets = self.games, self.get_delta_offsets()
        newest_first = games["finished_at"].argsort(kind="stable")[::-1]
        delta_counts = offsets_to_lengths(delta_offsets).take(newest_first[:window_size])
        participant_budget = window_size * PARTICIPANT_BUDGET_PER_GAME
        kept_count = int(delta_counts.cumsum().searchsorted(participant_budget, "right"))
        horizon = max(self.eviction_horizon, games["finished_at"][newest_first[kept_count]])
        self._store_fingerprints(newest_first[kept_count:][::-1], kept_count, window_size)
        is_kept = np.ones(len(games), bool)
        is_kept[newest_first[kept_count:]] = False
        kept_delta_count = _compact_games(games, self._rating_deltas, delta_offsets, is_kept)
        self._totals[0] = kept_count, kept_delta_count, horizon
        rebuild_hash_index(self._slots, self.games["key"].copy())

    def export_state(self) -> dict[str, StructuredArray]:
        return {"totals": self._totals, "games": self.games, "payments": self.rating_deltas}

    def restore_state(self, tables: dict[str, StructuredArray]) -> None:
        self._totals, self._games = tables["totals"], tables["games"]
        self._rating_deltas = tables["payments"]
        self._slots = build_hash_index(self.games["key"].copy())

    def export_fingerprints(self) -> dict[str, StructuredArray]:
        return self._fingerprints.export_state() if self._fingerprints else {}

    def restore_fingerprints(self, tables: dict[str, StructuredArray]) -> None:
        self._fingerprints = GameFingerprints.from_state(tables)


def compute_delta_offsets(games: StructuredArray, delta_count: int) -> IntArray:
    """Return the index of the first rating delta of each of `games`, followed by `delta_count`."""
    return np.append(games["first_payment"].astype(np.int64), delta_count)


@kernel
def _compact_games(
    games: StructuredArray,
    rating_deltas: StructuredArray,
    delta_offsets: IntArray,
    is_kept: StructuredArray,
) -> int:
    """Move the kept games and their rating deltas to the front, and return the number of deltas."""
    game_count = delta_count = 0
    for game_index in range(len(games)):
        if is_kept[game_index]:
            games[game_count] = games[game_index]
            games[game_count].first_payment = delta_count
            game_count += 1
            for delta_index in range(delta_offsets[game_index], delta_offsets[game_index + 1]):
                rating_deltas[delta_count] = rating_deltas[delta_index]
                delta_count += 1
    return delta_count


@kernel
def _classify_and_insert_games(
    games: StructuredArray,
    slots: HashArray,
    totals_table: StructuredArray,
    max_game_count: int,
    max_delta_count: int,
    horizon: int,
    matches: StructuredArray,
    game_headers: StructuredArray,
    game_indices: IntArray,
    rated_indices: IntArray,
    participant_indices: IntArray,
) -> tuple[int, int]:
    """Run the loop of `classify_and_insert`, and return the counts of classified and rated games.

    `matches` is empty, or has the result of a fingerprint lookup for each of `game_indices`.
    `rated_indices` and `participant_indices` are outputs. `totals.payments` counts rating deltas.
    """
    totals, rated_count = totals_table[0], 0
    initial_delta_count = totals.payments
    for position in range(len(game_indices)):
        if totals.games >= max_game_count or totals.payments >= max_delta_count:
            return position, rated_count
        if position + PREFETCH_DISTANCE < len(game_indices):
            upcoming_header = game_headers[game_indices[position + PREFETCH_DISTANCE]]
            prefetch_row(slots, get_initial_slot(slots, upcoming_header.game_id_hash))
        game_header = game_headers[game_indices[position]]
        slot = find_slot(games, slots, game_header.game_id_hash)
        existing_index = get_slot_row(slots, slot)
        if existing_index >= 0:
            game_header.status = _classify_known_game(game_header, games[existing_index].content)
        elif len(matches) and matches[position].verdict != NO_VERDICT:
            game_header.status = _classify_known_game(game_header, matches[position].content)
        else:
            game_header.status = _classify_unknown_game(game_header, horizon)
        if game_header.status < GameStatus.REPEATED.value:  # `RATED`, `UNRATED` or `VOIDED`
            set_slot(slots, slot, game_header.game_id_hash, totals.games)
            _write_recent_game(games[totals.games], game_header, totals.payments)
            totals.games += 1
        if game_header.status == GameStatus.RATED.value:
            rated_indices[rated_count] = game_indices[position]
            rated_count += 1
            for participant_index in get_participant_indices(game_header):
                participant_indices[totals.payments - initial_delta_count] = participant_index
                totals.payments += 1
    return len(game_indices), rated_count


@inline_function
def _classify_known_game(game_header: StructuredRow, original_content_hash: int) -> int:
    has_same_content = game_header.content_hash == original_content_hash
    return GameStatus.REPEATED.value if has_same_content else GameStatus.CONFLICT.value


@inline_function
def _classify_unknown_game(game_header: StructuredRow, horizon: int) -> int:
    if game_header.finished_at <= horizon and not game_header.rate_if_late:
        return GameStatus.TOO_LATE.value
    if game_header.is_excluded:  # The game is voided, or has a banned player.
        return GameStatus.VOIDED.value
    return GameStatus.RATED.value if game_header.rated else GameStatus.UNRATED.value


@inline_function
def _write_recent_game(game: StructuredRow, game_header: StructuredRow, delta_offset: int) -> None:
    game.key, game.content = game_header.game_id_hash, game_header.content_hash
    game.verdict = game_header.status
    game.finished_at, game.first_payment = game_header.finished_at, delta_offset


@kernel
def _find_game_indices(
    games: StructuredArray, slots: HashArray, game_id_hashes: HashArray, game_indices: IntArray
) -> None:
    for index in range(len(game_id_hashes)):
        game_indices[index] = get_slot_row(slots, find_slot(games, slots, game_id_hashes[index]))


@kernel
def _summarize_games(
    game_headers: StructuredArray, game_indices: IntArray
) -> tuple[int, int, bool]:
    """Return the participant count, the minimum `finished_at`, and if any has `rate_if_late`."""
    participant_count, min_finished_at, has_rate_if_late = 0, _MAX_TIMESTAMP, False
    for game_index in game_indices:
        game_header = game_headers[game_index]
        participant_count += game_header.participant_count
        min_finished_at = min(min_finished_at, game_header.finished_at)
        has_rate_if_late |= game_header.rate_if_late
    return participant_count, min_finished_at, has_rate_if_late
