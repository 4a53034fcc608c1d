"""The settings of the rating models. Ratings, deviations and drifts are in rating points.

The field names are the TOML keys, and are stored in the ledger and in snapshots. The docstrings
are the source of docs/configuration.md.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stream_rater.events.game_finished import Rating

RatingPoints = Annotated[float, Meta(ge=0, le=10_000)]
PositiveScale = Annotated[float, Meta(ge=1, le=10_000)]
AdvantagePoints = Annotated[float, Meta(ge=-1000, le=1000)]
Volatility = Annotated[float, Meta(ge=0.001, le=0.3)]
_LIST_LENGTH_LIMIT = Meta(max_length=100)


class BaseSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the pools file."""


class EarnedFloor(BaseSettings, frozen=True):
    """A rating floor that applies once a player has reached a peak rating."""

    peak: Rating
    """The peak rating that earns the floor."""
    floor: Rating
    """The floor. At most `peak`."""

    def __post_init__(self) -> None:
        if self.floor > self.peak:
            raise ValueError(f"`floor` ({self.floor:g}) is above `peak` ({self.peak:g})")


US_CHESS_FLOORS = tuple(EarnedFloor(floor + 200.0, floor) for floor in range(1200, 2101, 100))


class RatingRules(BaseSettings, frozen=True, kw_only=True):
    """The settings of a pool that apply to all of its models."""

    initial_rating: Rating = 1500.0
    """The published rating of a new player."""
    follow_imports: bool = True
    """Whether new players start at the pool's mean rating after an import, rounded to a multiple
    of 10. It applies only if `initial_rating` is 1500, the mean differs from 1500 by more than 200
    points, and at least 20 ratings and at least half of the players are imported. The mean omits
    fixed ratings and outliers. A season with a `middle` counts as an import; `set` and `fix` do
    not."""
    neutral: bool = True
    """The value for a game that omits `neutral`. Set `false` only if the first side is always
    white or at home, and never if winners are listed first."""
    prior_deviation: PositiveScale = 180.0
    """The deviation of a rating from `prior_ratings`."""
    floor: Rating | None = None
    """No game lowers a published rating below this. It does not raise a rating that is lower."""
    earned_floors: Annotated[tuple[EarnedFloor, ...], _LIST_LENGTH_LIMIT] | Literal["us-chess"] = ()
    """Floors by peak rating, as in `[{ peak = 2000, floor = 1800 }]`. `"us-chess"` is the peak
    minus 200, rounded down to a multiple of 100, from 1200 to 2100."""


class KFactorTier(BaseSettings, frozen=True, kw_only=True):
    """The K factor of the players who have reached a game count and a peak rating."""

    k: RatingPoints
    """The K factor."""
    games: Annotated[int, Meta(ge=0, le=1_000_000_000)] = 0
    """The minimum number of games."""
    peak: Rating | None = None
    """The minimum peak rating."""


class TieredK(BaseSettings, frozen=True, kw_only=True, tag_field="schedule", tag="fide"):
    """K is that of the last tier that the player has reached."""

    tiers: Annotated[tuple[KFactorTier, ...], _LIST_LENGTH_LIMIT] = (
        KFactorTier(k=40.0),
        KFactorTier(k=20.0, games=30),
        KFactorTier(k=10.0, games=30, peak=2400.0),
    )
    """The first tier applies to new players, and has only `k`."""

    def __post_init__(self) -> None:
        if not self.tiers or self.tiers[0].games or self.tiers[0].peak is not None:
            raise ValueError("the first of `tiers` applies to new players, and must have only `k`")


class FiveThirtyEightK(
    BaseSettings, frozen=True, kw_only=True, tag_field="schedule", tag="fivethirtyeight"
):
    """K = `max(floor, scale / (n + offset) ** power)`, for a player with n games."""

    scale: Annotated[float, Meta(gt=0, le=1_000_000)] = 250.0
    """The numerator."""
    offset: PositiveScale = 5.0
    """Added to the game count."""
    power: Annotated[float, Meta(ge=0, le=2)] = 0.4
    """The exponent."""
    floor: RatingPoints = 0.0
    """The minimum K."""


class ShrinkingK(BaseSettings, frozen=True, kw_only=True, tag_field="schedule", tag="shrinking"):
    """K = `max(floor, scale / (n + offset))`, for a player with n games."""

    scale: Annotated[float, Meta(gt=0, le=1_000_000)] = 800.0
    """The numerator."""
    offset: PositiveScale = 5.0
    """Added to the game count."""
    floor: RatingPoints = 16.0
    """The minimum K. With 0, K tends to zero, and established ratings stop tracking skill."""


class EloSettings(BaseSettings, frozen=True, kw_only=True, tag_field="kind", tag="elo"):
    """The settings of the Elo model."""

    k: RatingPoints | TieredK | FiveThirtyEightK | ShrinkingK = 32.0
    """The K factor: a number, or a schedule such as `{ schedule = "shrinking", floor = 12 }`."""
    divisor: PositiveScale = 400.0
    """The rating difference at which the odds are ten to one."""
    curve: Literal["logistic", "normal"] = "logistic"
    """`"normal"` is Elo's original curve, in which a performance has a standard deviation of half
    the divisor."""
    advantage: AdvantagePoints = 0.0
    """The first side's advantage in a game that is not neutral."""


class _BaseGlickoSettings(BaseSettings, frozen=True, kw_only=True, tag_field="kind"):
    initial_deviation: PositiveScale = 350.0
    """A new player's deviation, and the maximum that inactivity can cause."""
    min_deviation: RatingPoints = 30.0
    """The minimum deviation, which keeps the most active players' ratings responsive."""
    advantage: AdvantagePoints = 0.0
    """The first side's advantage in a game that is not neutral."""

    def __post_init__(self) -> None:
        if self.min_deviation > self.initial_deviation:
            raise ValueError(
                f"`min_deviation` ({self.min_deviation:g}) is above "
                f"`initial_deviation` ({self.initial_deviation:g})"
            )


class GlickoSettings(_BaseGlickoSettings, frozen=True, kw_only=True, tag="glicko"):
    """The settings of the Glicko model."""

    drift_per_root_day: RatingPoints = 5.0
    """The variance grows by the square of this value per day."""
    drift_per_game: RatingPoints = 0.0
    """The variance grows by the square of this value per game."""


class Glicko2Settings(_BaseGlickoSettings, frozen=True, kw_only=True, tag="glicko2"):
    """The settings of the Glicko-2 model."""

    initial_volatility: Volatility = 0.06
    """A new player's drift per rating period, in Glickman's units of 173.7 points."""
    max_volatility: Volatility = 0.1
    """The maximum volatility."""
    tau: Annotated[float, Meta(ge=0.01, le=2)] = 0.75
    """Glickman's system constant, which limits how fast the volatility changes."""
    periods_per_day: Annotated[float, Meta(ge=0, le=1000)] = 0.21436
    """Rating periods per day. The default is lichess's, which takes a deviation from 60 to 110 in
    a year."""
    periods_per_game: Annotated[float, Meta(ge=0, le=10)] = 0.0
    """Rating periods added per game. With 1, and `periods_per_day = 0`, each game is one period,
    as in Glickman's paper."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.initial_volatility > self.max_volatility:
            raise ValueError(
                f"`initial_volatility` ({self.initial_volatility:g}) is above "
                f"`max_volatility` ({self.max_volatility:g})"
            )


class AdaptiveSettings(BaseSettings, frozen=True, kw_only=True, tag_field="kind", tag="adaptive"):
    """The settings of the default model. The numbers are initial values of learned parameters."""

    initial_deviation: Annotated[float, Meta(ge=10, le=1000)] = 220.0
    """The standard deviation of new players' skills."""
    drift_per_root_day: Annotated[float, Meta(ge=0.01, le=100)] = 4.0
    """The drift of skill in one day. In 100 days, it is ten times as large."""
    drift_per_game: Annotated[float, Meta(ge=0.01, le=100)] = 4.0
    """The drift of skill in one game."""
    advantage: AdvantagePoints = 0.0
    """The first side's advantage in a game that is not neutral."""
    margins: bool = True
    """Whether the margin of victory, from a game's `scores`, affects ratings."""


type ModelSettings = EloSettings | GlickoSettings | Glicko2Settings | AdaptiveSettings
