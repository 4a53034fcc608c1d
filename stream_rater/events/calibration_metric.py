"""The calibration-metric event.

The event holds sums and counts, never means, so that windows are additive. `calibration_summary`
sums them and derives the statistics.

A side's score is 1 for a win, 0.5 for a draw and 0 for a loss. The "favourite" is the side with the
higher expected score. The "forecast scores" in `Scores` are instead measures of forecast quality.
"""

from datetime import datetime
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from stream_rater.events.learned_features import LearnedFeatures

BASELINE_MODEL = "elo"
"""The name of the model that the others are compared with, if the pool runs it."""
MIN_KNOWN_PLAYER_GAMES = 30
"""The game count at which a player leaves the cohort `newcomers`."""
INACTIVITY_DAYS = 30
"""The number of days without a game after which a player counts as inactive."""
BIN_COUNT = 10
"""The number of bins of expected scores in `Bins`."""
BUCKET_WIDTH_POINTS = 100
"""The width of a bucket of the rating histogram in `Population`."""

type Cohort = Literal["newcomers", "returning", "active"]
"""The cohort of a game, by the state of its players before the game.

It is `newcomers` if at least half of them have fewer than `MIN_KNOWN_PLAYER_GAMES` games, otherwise
`returning` if at least half were inactive for `INACTIVITY_DAYS`, and otherwise `active`. The last
two together form the group `known`.
"""
COHORTS: tuple[Cohort, ...] = get_args(Cohort.__value__)


class Gain(Struct, gc=False):
    """The count, sum and sum of squares of another model's per-game log-loss minus this model's."""

    games: int
    sum: float
    squares: float


class Bins(Struct, gc=False):
    """Sums in ten bins of the favourite's expected score, each 0.05 wide, starting at 0.5."""

    games: list[float]
    expected: list[float]
    scored: list[float]
    """The sum of the favourite's actual scores in each bin."""


class Scores(Struct, gc=False):
    """One model's summed forecast scores. A multi-sided game counts as the mean over its pairs."""

    games: int
    log_loss: Annotated[float, Meta(description="The sum, in nats. A draw is half a win.")]
    log_loss_squares: float
    """The sum of the squared per-game log-losses, for the standard error."""
    brier: Annotated[float, Meta(description="The sum of (score - expected score) squared.")]
    decisive: Annotated[float, Meta(description="The number of games that were not drawn.")]
    correct: Annotated[
        float,
        Meta(
            description="Decisive games won by the favourite. A game with no favourite counts half."
        ),
    ]
    bins: Bins
    gains: Annotated[
        dict[str, Gain], Meta(description="The gains over `elo` and over the live model.")
    ]


class CalibrationSums(Struct, kw_only=True, gc=False):
    """The additive fields of a calibration window."""

    games: int
    draws: float
    draw_forecasts: Annotated[
        int, Meta(description="The number of games that had a draw probability.")
    ] = 0
    expected_draws: Annotated[
        float, Meta(description="The sum of those probabilities, to compare with `draws`.")
    ] = 0.0
    first_side_games: Annotated[int, Meta(description="The number of non-neutral games.")]
    first_side_score: Annotated[
        float, Meta(description="The first side's total score in non-neutral games.")
    ]
    models: Annotated[
        dict[str, dict[Cohort, Scores]],
        Meta(description="Scores by model (live model first), then by non-empty cohort."),
    ]


class Population(Struct, gc=False):
    """The pool's players when the window closed.

    An active player has a game within 30 days of the pool's latest game, and is not a bot.
    """

    players: int
    provisional: int
    active: int
    mean_active_rating: float | None
    lowest_bucket: Annotated[int, Meta(description="The rating at which `buckets` starts.")]
    buckets: Annotated[list[int], Meta(description="The player count per 100 rating points.")]
    stride: Annotated[
        int,
        Meta(description="The sampling interval: the statistics use every n-th player."),
    ]


# The class name is public: it names a definition in the JSON Schema.
class Advice(Struct, gc=False):
    """The K factors recommended for rating the pool with Elo, derived from the measured drift.

    K is Elo's step size: the maximum rating delta of one game.
    """

    drift: Annotated[
        float,
        Meta(description="The standard deviation of the change in skill per game, in points."),
    ]
    k: Annotated[float, Meta(description="The optimal fixed K for players with 30 games or more.")]
    k_floor: Annotated[
        float,
        Meta(description="The recommended minimum of a K that decreases with the game count."),
    ]


class CalibrationMetric(CalibrationSums, gc=False):
    """The forecast quality of a pool's models over one window of games. The key is the pool."""

    pool: str
    first_game: Annotated[
        int,
        Meta(description="The first game's number among the pool's rated games, from 1."),
    ]
    until: Annotated[datetime, Meta(description="The latest `finished_at` in the pool.")]
    live: Annotated[str, Meta(description="The model whose ratings are published.")]
    population: Population
    learned: Annotated[
        dict[str, dict[str, float]], Meta(description="The learned parameters, by model.")
    ]
    advice: Annotated[Advice | None, Meta(description="Null unless a model measures the drift.")]
    draw_parameter: Annotated[
        float | None, Meta(description="The learned v in draw = v * sqrt(win * loss).")
    ] = None
    features: Annotated[
        LearnedFeatures | None,
        Meta(
            description="The largest learned effects of `stats`, `context`, `attributes` and "
            "`parties`. Null if the pool has none. After a pool's first 100 games, also null "
            "unless the window has a game whose number is a multiple of 100."
        ),
    ] = None
