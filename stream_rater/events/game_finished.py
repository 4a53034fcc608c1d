"""The game-finished event, as produced by a game backend."""

import math
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stream_rater.events.rating_range import InputRating, format_range_error
from stream_rater.events.timestamps import (
    MAX_AMBIGUOUS_MILLISECONDS,
    MAX_EPOCH_MILLISECONDS,
    MAX_EPOCH_SECONDS,
    MIN_AMBIGUOUS_MILLISECONDS,
    MIN_EPOCH_MILLISECONDS,
    MIN_EPOCH_SECONDS,
)

MAX_ID_LENGTH = 256
MAX_PLAYERS = 50_000
"""The maximum number of players in one game."""
MAX_RECORD_BYTES = 4 << 20
MAX_RATING = 1_000_000
MAX_CLOCK_SKEW = timedelta(days=1)
"""How far in the future `finished_at` may be."""
RANKS_BY_RESULT = {"1-0": (1, 2), "0-1": (2, 1), "1/2-1/2": (1, 1)}

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
_EPOCH_NUMBER_SCHEMA = {
    "description": "Epoch seconds or milliseconds. A language's zero or minimum time is invalid.",
    "anyOf": [
        {"minimum": MIN_EPOCH_SECONDS, "exclusiveMaximum": MAX_EPOCH_SECONDS},
        {"minimum": MAX_AMBIGUOUS_MILLISECONDS},
        {"exclusiveMaximum": MIN_AMBIGUOUS_MILLISECONDS},
    ],
}
# The decoders pass each value to `normalize_timestamp`.
Timestamp = (
    Annotated[datetime, Meta(tz=True)]
    | Annotated[
        float,
        Meta(ge=MIN_EPOCH_MILLISECONDS, lt=MAX_EPOCH_MILLISECONDS),
        Meta(extra_json_schema=_EPOCH_NUMBER_SCHEMA),
    ]
)
Rank = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Rating = Annotated[float, Meta(ge=-MAX_RATING, le=MAX_RATING)]
Score = Annotated[float, Meta(ge=-1e15, le=1e15)]
Share = Annotated[float, Meta(ge=0, le=1)]
Team = Annotated[list[Id], Meta(min_length=1)]


def _describe_feature(description: str, json_type: str, item_schema: dict[str, Any]) -> Meta:
    """Return the schema of an optional object or array whose items have `item_schema`."""
    keyword = "items" if json_type == "array" else "additionalProperties"
    return Meta(
        description=f"{description} The service ignores an entry of another shape.",
        extra_json_schema={"type": [json_type, "null"], keyword: item_schema},
    )


_TEXT_SCHEMA = {"type": ["string", "integer", "boolean"]}
# These are `Any` because an entry of another shape does not invalidate its game.
Context = Annotated[
    Any,
    _describe_feature("The game's conditions, such as its map or mode.", "object", _TEXT_SCHEMA),
]
Attributes = Annotated[
    Any,
    _describe_feature(
        "What each player played as, such as a hero or a role, by player id.",
        "object",
        {"type": "object", "additionalProperties": _TEXT_SCHEMA},
    ),
]
Stats = Annotated[
    Any,
    _describe_feature(
        "What each player did, such as kills and deaths, by player id.",
        "object",
        {"type": "object", "additionalProperties": {"type": ["number", "boolean"]}},
    ),
]
Parties = Annotated[
    Any,
    _describe_feature(
        "The player ids of each group of teammates who queued together.",
        "array",
        {"type": "array", "items": {"type": ["string", "integer"]}, "uniqueItems": True},
    ),
]


class GameTooLargeError(ValueError):
    """A game exceeds `MAX_PLAYERS`. Raised during decoding, before any per-player work."""


class BasicGame(Struct, gc=False, omit_defaults=True):
    """The fields of `GameFinished` other than its features. Most games have no others."""

    game_id: Annotated[Id, Meta(description='Unique in its pool. 7 and "7" are the same id.')]
    finished_at: Annotated[
        Timestamp, Meta(description="RFC 3339 with an offset, epoch seconds or epoch milliseconds.")
    ]
    pool: Annotated[Id, Meta(description="The set of players who are rated together.")] = "default"
    players: Annotated[list[Id] | None, Meta(description="One player per side.")] = None
    teams: Annotated[list[Team] | None, Meta(description="The players of each side.")] = None
    result: Annotated[
        Literal["1-0", "0-1", "1/2-1/2"] | None,
        Meta(description="The result of a game with two sides."),
    ] = None
    ranks: Annotated[
        list[Rank] | None,
        Meta(description="One rank per side. Lower is better, and equal ranks tie."),
    ] = None
    scores: Annotated[list[Score] | None, Meta(description="One score per side.")] = None
    prior_ratings: Annotated[
        dict[str, InputRating] | None,
        Meta(description="The initial ratings of new players, by player id."),
    ] = None
    shares: Annotated[
        dict[str, Share] | None, Meta(description="The fraction of the game played, by player id.")
    ] = None
    rated: Annotated[bool, Meta(description="False for an unrated or abandoned game.")] = True
    neutral: Annotated[
        bool | None, Meta(description="False if the first side is white or at home.")
    ] = None
    rate_if_late: Annotated[
        bool, Meta(description="Rate the game even if it is older than the deduplication window.")
    ] = False

    def __post_init__(self) -> None:
        side_count = len(self.players or self.teams or ())
        if side_count < 2:
            raise ValueError("`players` or `teams` must list at least two sides")
        # Two teams within the limit skip the call, which would add a tenth to their decoding time.
        if side_count > 2 or (
            self.teams and (self.players or len(self.teams[0]) + len(self.teams[1]) > MAX_PLAYERS)
        ):
            self._validate_sides()
        if self.result is None or self.ranks is not None or side_count > 2:
            self._validate_ranks(side_count)
        if self.scores is not None and len(self.scores) != side_count:
            raise ValueError(f"`scores` has {len(self.scores)} entries for {side_count} sides")
        if self.shares or self.prior_ratings:
            self._validate_player_values()

    def _validate_sides(self) -> None:
        if self.players and self.teams:
            raise ValueError("give `players` or `teams`, not both")
        if len(self.players or ()) + sum(map(len, self.teams or ())) > MAX_PLAYERS:
            raise GameTooLargeError(f"the game has more than {MAX_PLAYERS} players")

    def _validate_ranks(self, side_count: int) -> None:
        if self.result is not None and self.ranks is not None:
            raise ValueError("give `result` or `ranks`, not both")
        if self.result is not None:
            raise ValueError(f"`result` is for two sides; give `ranks` for {side_count}")
        if self.ranks is None and self.rated:
            raise ValueError("a rated game needs `result` or `ranks`")
        if self.ranks is not None and len(self.ranks) != side_count:
            raise ValueError(f"`ranks` has {len(self.ranks)} entries for {side_count} sides")

    def _validate_player_values(self) -> None:
        sides, shares = self.get_sides(), self.shares or {}
        player_ids = {player for side in sides for player in side}
        for field, values_by_player in (
            ("shares", shares),
            ("prior_ratings", self.prior_ratings or {}),
        ):
            if unknown_ids := values_by_player.keys() - player_ids:
                player_id = min(unknown_ids)[:MAX_ID_LENGTH]
                raise ValueError(f"`{field}` names {player_id!r}, who is not in the game")
        for player_id, rating in (self.prior_ratings or {}).items():
            # In a game batch, NaN means that there is no prior rating.
            if math.isnan(rating):
                raise ValueError(format_range_error("prior_ratings", rating, player_id))
        if not all(any(shares.get(player, 1) for player in side) for side in sides):
            raise ValueError("`shares` is 0 for every player of a side")

    def get_sides(self) -> list[list[str]]:
        """Return the player ids of each side, as strings."""
        teams = self.teams or [[player] for player in self.players or ()]
        return [list(map(str, team)) for team in teams]


class GameFinished(BasicGame):
    """A finished game. Set `players` or `teams`, and `result` or `ranks`."""

    context: Context = None
    attributes: Attributes = None
    stats: Stats = None
    parties: Parties = None
