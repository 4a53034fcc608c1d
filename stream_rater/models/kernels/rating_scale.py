"""The rules for published ratings that all algorithms share: the newcomer rating and the floors."""

import functools
from typing import Literal

import numpy as np

from stream_rater.jit.array_types import FloatArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_function
from stream_rater.models.settings import US_CHESS_FLOORS, EarnedFloor, RatingRules

MAX_PUBLISHED_RATING = 10_000_000.0
MIN_IMPORTED_PLAYERS = 20
"""The minimum number of imported ratings before `imported_mean` is computed."""
IMPORTED_MEAN_TOLERANCE = 200
"""`imported_mean` replaces `initial_rating` only if they differ by more than this many points."""
_DEFAULT_INITIAL_RATING = RatingRules().initial_rating
_MIN_OUTLIER_DISTANCE = 2000
_OUTLIER_MEDIAN_DEVIATIONS = 10
"""An outlier is both this many points and this many median absolute deviations from the median."""
_MAX_MEDIAN_SAMPLE_SIZE = 10_000

# One row per model of a pool: aggregates of the published ratings, and the defaults that derive
# from them and from `RatingRules`. Snapshots store these field names.
RATING_SCALE_DTYPE = np.dtype(
    [
        ("players", "<i8"),  # The number of players with a rating.
        ("total", "<f8"),  # The sum of their published ratings.
        ("placed", "<i8"),  # The number of imported ratings.
        # The mean published rating, without bots and outliers, after the latest import that left
        # `placed` at least `MIN_IMPORTED_PLAYERS` and at least half of `players`. NaN until then.
        ("imported_mean", "<f8"),
        # `apply_rating_rules` derives the remaining fields.
        ("entry", "<f8"),  # The newcomer rating.
        ("prior_deviation", "<f8"),  # The deviation of a rating from `prior_ratings`.
        ("neutral", "<i8"),  # For a game that omits `neutral`: 1 if no side has an advantage.
    ]
)
FLOOR_DTYPE = np.dtype([("peak", "f8"), ("floor", "f8")])


def apply_rating_rules(rating_scale: StructuredRow, rules: RatingRules) -> None:
    """Copy `rules` into `rating_scale`, and compute the newcomer rating."""
    rating_scale["prior_deviation"], rating_scale["neutral"] = rules.prior_deviation, rules.neutral
    rating, imported_mean = rules.initial_rating, float(rating_scale["imported_mean"])
    if (
        rules.follow_imports
        and rating == _DEFAULT_INITIAL_RATING
        and abs(imported_mean - rating) > IMPORTED_MEAN_TOLERANCE
    ):
        rating = round(imported_mean, -1)
    rating_scale["entry"] = rating if rules.floor is None else max(rating, rules.floor)


def record_imported_ratings(
    rating_scale: StructuredRow, imported_count: int, excluded_ratings: FloatArray
) -> None:
    """Count imported ratings, and update `imported_mean` if there are enough.

    The mean omits `excluded_ratings`, which are ratings of the pool's players.
    """
    rating_scale["placed"] += imported_count
    player_count = rating_scale["players"] - len(excluded_ratings)
    if player_count > 0 and rating_scale["placed"] >= max(MIN_IMPORTED_PLAYERS, player_count / 2):
        total = rating_scale["total"] - excluded_ratings.sum()
        rating_scale["imported_mean"] = total / player_count


def flag_outliers(ratings: FloatArray) -> StructuredArray:
    """Return whether each of `ratings` is too far from their median to be part of a mean.

    >>> flag_outliers(np.array([1400, 1500, 1600, 2700, 15_000])).tolist()
    [False, False, False, False, True]
    """
    if not len(ratings):
        return np.zeros(0, bool)
    sample = ratings[:: 1 + len(ratings) // _MAX_MEDIAN_SAMPLE_SIZE]
    median = np.median(sample)
    max_distance = _OUTLIER_MEDIAN_DEVIATIONS * np.median(np.abs(sample - median))
    return np.asarray(np.abs(ratings - median) > max(_MIN_OUTLIER_DISTANCE, max_distance))


@functools.lru_cache(maxsize=256)
def build_floor_table(
    pool_floor: float | None, earned_floors: tuple[EarnedFloor, ...] | Literal["us-chess"]
) -> StructuredArray:
    """Return the floors in descending order, including one that applies to every peak."""
    if earned_floors == "us-chess":
        earned_floors = US_CHESS_FLOORS
    floors = [(row.peak, row.floor) for row in earned_floors]
    floors.append((-np.inf, -MAX_PUBLISHED_RATING if pool_floor is None else pool_floor))
    return np.array(sorted(floors, key=lambda row: -row[1]), FLOOR_DTYPE)


@inline_function
def apply_rating_floor(floors: StructuredArray, player: StructuredRow, rating: float) -> float:
    """Return `rating`, limited below by the player's floor, or by their current rating if lower."""
    index = 0
    while player.peak < floors[index].peak:
        index += 1
    return max(rating, min(floors[index].floor, player.rating))


@inline_function
def set_published_rating(rating_scale: StructuredRow, player: StructuredRow, rating: float) -> None:
    """Set the rating, clamped to `MAX_PUBLISHED_RATING`, and update the peak and the pool's sum."""
    rating = min(max(rating, -MAX_PUBLISHED_RATING), MAX_PUBLISHED_RATING)
    rating_scale.total += rating - player.rating
    player.rating, player.peak = rating, max(player.peak, rating)


@inline_function
def initialize_published_rating(
    rating_scale: StructuredRow, player: StructuredRow, rating: float, peak: float
) -> None:
    """Set the rating and the peak, and count the player if their row is still zeroed."""
    rating_scale.players += player.rating == 0 and player.peak == 0
    player.peak = peak
    set_published_rating(rating_scale, player, rating)
