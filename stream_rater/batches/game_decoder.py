"""Decoding and validation of game-finished events. Later stages assume that games are valid."""

from array import array
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stream_rater.batches.feature_decoder import build_game_features, has_feature_fields
from stream_rater.batches.game_batch import (
    GAME_ATTRIBUTES_DTYPE,
    NEUTRAL_UNSPECIFIED,
    PARTICIPANT_DTYPE,
    SIDE_DTYPE,
    GameBatch,
)
from stream_rater.batches.game_event_decoder import IgnoredField, decode_game_events
from stream_rater.batches.timestamp_column import build_timestamp_column
from stream_rater.columnar.ragged import (
    compute_list_offsets,
    get_list_indices,
    get_max_length,
    offsets_to_lengths,
)
from stream_rater.columnar.string_array import StringArray
from stream_rater.events.game_finished import (
    MAX_CLOCK_SKEW,
    MAX_ID_LENGTH,
    RANKS_BY_RESULT,
    BasicGame,
    Id,
)
from stream_rater.events.rating_range import MAX_INPUT_RATING, format_range_error
from stream_rater.events.rejection import Reason, Rejection
from stream_rater.events.timestamps import (
    EPOCH,
    MAX_AMBIGUOUS_MILLISECONDS,
    ImplausibleTimestampError,
    normalize_timestamp,
    to_epoch_microseconds,
)
from stream_rater.jit.array_types import HashArray, IntArray, StructuredArray
from stream_rater.jit.decorators import kernel

_PACKED_RANKS_BY_RESULT = {
    result: array("i", ranks).tobytes() for result, ranks in RANKS_BY_RESULT.items()
}
_MAX_TIMESTAMP = to_epoch_microseconds(EPOCH.replace(year=9999))
_NEUTRAL_BYTE_BY_VALUE = {None: NEUTRAL_UNSPECIFIED % 256, False: 0, True: 1}


class DecodeResult(NamedTuple):
    games: GameBatch
    """The valid games. The `source_offset` of each is its index in the input."""
    rejections: list[Rejection]


def decode_games(
    values: Sequence[bytes | None],
    now: datetime | None = None,
    ignored_field_counts: Counter[IgnoredField] | None = None,
) -> DecodeResult:
    """Decode each of `values` into either a game or a rejection. See `validate_games` for `now`.

    Adds the unknown and the malformed fields of the decoded events to `ignored_field_counts`.
    """
    events, rejections = decode_game_events(values, ignored_field_counts)
    games, batch_rejections = convert_game_events(events, now, ignored_field_counts)
    if rejections:
        # Convert indices into `events` to indices into `values`.
        rejected_indices = [rejection.input_index for rejection in rejections]
        input_indices = np.delete(np.arange(len(values)), rejected_indices)
        attributes = games.game_attributes
        attributes["source_offset"] = input_indices[attributes["source_offset"]]
        batch_rejections = [
            rejection._replace(input_index=int(input_indices[rejection.input_index]))
            for rejection in batch_rejections
        ]
    return DecodeResult(games, sorted(rejections + batch_rejections))


def convert_game_events(
    events: Sequence[BasicGame],
    now: datetime | None = None,
    ignored_field_counts: Counter[IgnoredField] | None = None,
) -> DecodeResult:
    """Convert `events` to columns, normalize their timestamps, and apply `validate_games`."""
    games = build_game_batch(events, ignored_field_counts)
    rejections = _normalize_timestamps(events, games.game_attributes["finished_at"])
    return _remove_invalid_games(games, now, rejections)


def validate_games(games: GameBatch, now: datetime | None = None) -> DecodeResult:
    """Apply the checks that run on entire columns, and remove the games that fail them.

    If `now` is given, a game that finished more than `MAX_CLOCK_SKEW` after it is rejected.
    """
    return _remove_invalid_games(games, now, [])


def _remove_invalid_games(
    games: GameBatch, now: datetime | None, known_rejections: list[Rejection]
) -> DecodeResult:
    max_timestamp = to_epoch_microseconds(now + MAX_CLOCK_SKEW) if now else _MAX_TIMESTAMP
    rejections = {
        rejection.input_index: rejection
        for rejection in chain(known_rejections, _find_rejections(games, max_timestamp))
    }
    if rejections:
        games = games.take(np.delete(np.arange(games.game_count), list(rejections)))
    return DecodeResult(games, sorted(rejections.values()))


def _normalize_timestamps(events: Sequence[BasicGame], finished_at: IntArray) -> list[Rejection]:
    """Correct the elements of `finished_at` that are in seconds, and reject the implausible ones.

    Both kinds are before 1971 when read as milliseconds, so later games are not inspected.
    """
    indices = (finished_at < 1000 * MAX_AMBIGUOUS_MILLISECONDS).nonzero()[0].tolist()
    if not indices:
        return []
    timestamps: list[datetime | float] = []
    rejections = []
    for index in indices:
        try:
            timestamps.append(normalize_timestamp(events[index].finished_at, "finished_at"))
        except ImplausibleTimestampError as error:
            timestamps.append(EPOCH)
            rejections.append(Rejection(index, Reason.INVALID, str(error)))
    finished_at[indices] = build_timestamp_column(timestamps)
    return rejections


def build_game_batch(
    events: Sequence[BasicGame], ignored_field_counts: Counter[IgnoredField] | None = None
) -> GameBatch:
    """Convert `events` to columns. A numeric `finished_at` is read as epoch milliseconds.

    Adds the fields that have a malformed feature to `ignored_field_counts`.
    """
    sides_by_game: list[Any] = [event.players or event.teams for event in events]
    side_offsets = compute_list_offsets(sides_by_game)
    player_ids = list(chain.from_iterable(sides_by_game))
    participant_offsets = np.arange(len(player_ids) + 1)
    if any([event.teams for event in events]):  # noqa: C419 - a generator is slower
        teams = [side if type(side) is list else (side,) for side in player_ids]
        participant_offsets = compute_list_offsets(teams)
        player_ids = list(chain.from_iterable(teams))
    has_options = _has_optional_values(events)
    games = GameBatch(
        game_ids=_build_id_column([event.game_id for event in events]),
        pool_names=_build_id_column([event.pool for event in events]),
        game_attributes=_build_game_attributes(events, has_options),
        side_offsets=side_offsets,
        sides=_build_sides(events, side_offsets, has_options),
        participant_offsets=participant_offsets,
        participants=_build_participants(
            events if has_options else (), participant_offsets.take(side_offsets), player_ids
        ),
        player_ids=_build_id_column(player_ids),
    )
    if has_feature_fields(events):
        return games._replace(features=build_game_features(events, games, ignored_field_counts))
    return games


def _has_optional_values(events: Sequence[BasicGame]) -> bool:
    """Return whether any event sets one of six optional fields. One pass is faster than six."""
    for event in events:
        if event.scores or event.shares or event.prior_ratings:
            return True
        if event.neutral is not None or event.rate_if_late or not event.rated:
            return True
    return False


def _build_id_column(ids: list[Any]) -> StringArray:
    try:
        return StringArray.from_strings(ids)
    except TypeError:  # Some ids are integers.
        return StringArray.from_strings(list(map(str, ids)))


def _build_game_attributes(events: Sequence[BasicGame], has_options: bool) -> StructuredArray:
    attributes = np.zeros(len(events), GAME_ATTRIBUTES_DTYPE)
    attributes["finished_at"] = build_timestamp_column([event.finished_at for event in events])
    attributes["source_offset"] = np.arange(len(events))
    if not has_options:
        attributes["neutral"], attributes["rated"] = NEUTRAL_UNSPECIFIED, True
        return attributes
    attributes["neutral"] = np.frombuffer(
        bytes([_NEUTRAL_BYTE_BY_VALUE[event.neutral] for event in events]), "i1"
    )
    attributes["rated"] = np.frombuffer(bytes([event.rated for event in events]), bool)
    attributes["rate_if_late"] = np.frombuffer(
        bytes([event.rate_if_late for event in events]), bool
    )
    return attributes


def _build_sides(
    events: Sequence[BasicGame], side_offsets: IntArray, has_options: bool
) -> StructuredArray:
    ranks = [
        _PACKED_RANKS_BY_RESULT[event.result]
        if event.result
        else array("i", event.ranks or [1] * len(event.get_sides()))
        for event in events
    ]
    sides = np.empty(side_offsets[-1], SIDE_DTYPE)
    sides["rank"] = np.frombuffer(b"".join(ranks), np.intc)
    sides["score"] = np.nan
    if has_options and (
        scores := [score for event in events if event.scores for score in event.scores]
    ):
        has_scores = np.array([event.scores is not None for event in events])
        sides["score"][has_scores.repeat(offsets_to_lengths(side_offsets))] = scores
    return sides


def _build_participants(
    events: Sequence[BasicGame], game_participant_offsets: IntArray, player_ids: list[Id]
) -> StructuredArray:
    """Return one row per player id. `game_participant_offsets` delimits the games.

    `events` may be empty if none has `shares` or `prior_ratings`.
    """
    participants = np.empty(len(player_ids), PARTICIPANT_DTYPE)
    for field, default, values_by_game in (
        ("share", 1.0, [event.shares for event in events]),
        ("prior_rating", np.nan, [event.prior_ratings for event in events]),
    ):
        participants[field] = default
        if any(values_by_game):
            values_and_player_ids = zip(
                map(
                    values_by_game.__getitem__, get_list_indices(game_participant_offsets).tolist()
                ),
                player_ids,
                strict=True,
            )
            participants[field] = [
                values.get(str(player_id), default) if values else default
                for values, player_id in values_and_player_ids
            ]
    return participants


def _find_rejections(games: GameBatch, max_timestamp: int) -> Iterator[Rejection]:
    game_participant_offsets = games.game_participant_offsets
    for game_index, participant_index in _find_duplicate_players(
        games.player_ids.compute_hashes(), game_participant_offsets
    ):
        player_id = games.player_ids.get_string(participant_index)[:MAX_ID_LENGTH]
        yield Rejection(game_index, Reason.INVALID, f"player {player_id!r} is in the game twice")
    for field, ids in (
        ("game_id", games.game_ids),
        ("pool", games.pool_names),
        ("players", games.player_ids),
    ):
        # msgspec has checked the length of string ids. This check is for integer ids.
        if get_max_length(ids.offsets) <= MAX_ID_LENGTH:
            continue
        for index in (offsets_to_lengths(ids.offsets) > MAX_ID_LENGTH).nonzero()[0].tolist():
            if len(ids.get_string(index)) > MAX_ID_LENGTH:
                game_index = (
                    bisect(game_participant_offsets, index) - 1
                    if ids is games.player_ids
                    else index
                )
                message = f"`{field}` has an id of more than {MAX_ID_LENGTH} characters"
                yield Rejection(game_index, Reason.INVALID, message)
    if not _has_value_out_of_range(games.game_attributes, games.participants, max_timestamp):
        return
    prior_ratings = games.participants["prior_rating"]
    for index in (np.abs(prior_ratings) > MAX_INPUT_RATING).nonzero()[0].tolist():
        player_id = games.player_ids.get_string(index)[:MAX_ID_LENGTH]
        message = format_range_error("prior_ratings", prior_ratings[index], player_id)
        yield Rejection(bisect(game_participant_offsets, index) - 1, Reason.INVALID, message)
    finished_at = games.game_attributes["finished_at"]
    for game_index in (finished_at > max_timestamp).nonzero()[0].tolist():
        message = "`finished_at` is more than a day in the future"
        yield Rejection(game_index, Reason.IN_THE_FUTURE, message)


@kernel
def _has_value_out_of_range(
    game_attributes: StructuredArray, participants: StructuredArray, max_timestamp: int
) -> bool:
    """Return whether a timestamp or a prior rating is too large. NumPy is slower on a few games."""
    is_out_of_range = False
    for index in range(len(game_attributes)):
        is_out_of_range |= game_attributes[index].finished_at > max_timestamp
    for index in range(len(participants)):
        is_out_of_range |= abs(participants[index].prior_rating) > MAX_INPUT_RATING
    return is_out_of_range


def _find_duplicate_players(
    player_hashes: HashArray, game_participant_offsets: IntArray
) -> Iterator[tuple[int, int]]:
    """Yield (game index, participant index) for each game that lists a player more than once."""
    min_slot_count = 2 * get_max_length(game_participant_offsets)
    duplicate_indices = np.full(len(game_participant_offsets) - 1, -1)
    slots = np.full(1 << min_slot_count.bit_length(), -1)
    _scan_for_duplicates(player_hashes, game_participant_offsets, slots, duplicate_indices)
    return (
        (game_index, int(duplicate_indices[game_index]))
        for game_index in (duplicate_indices >= 0).nonzero()[0].tolist()
    )


@kernel
def _scan_for_duplicates(
    player_hashes: HashArray,
    game_participant_offsets: IntArray,
    slots: IntArray,
    duplicate_indices: IntArray,
) -> None:
    """Write the index of a duplicate participant to `duplicate_indices`, for each game with one.

    `slots` is a hash table of participant indices, where a slot of an earlier game counts as empty.
    """
    slot_mask = len(slots) - 1
    for game_index in range(len(duplicate_indices)):
        for participant_index in range(
            game_participant_offsets[game_index], game_participant_offsets[game_index + 1]
        ):
            slot = np.int64(player_hashes[participant_index]) & slot_mask
            while (
                slots[slot] >= game_participant_offsets[game_index]
                and player_hashes[slots[slot]] != player_hashes[participant_index]
            ):
                slot = (slot + 1) & slot_mask
            if slots[slot] >= game_participant_offsets[game_index]:
                duplicate_indices[game_index] = participant_index
            slots[slot] = participant_index
