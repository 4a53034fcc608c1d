"""The rating-command event, which requests a correction, and the command-result event.

A command changes ratings permanently, so an unknown field is an error. After `decode_command`, ids
are strings and timestamps are datetimes in UTC.

The names and the order of a command's fields are part of the stored format, because a stored hash
of the command covers them.
"""

from collections import Counter
from collections.abc import Sequence
from datetime import MINYEAR, datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from stream_rater.events.game_finished import MAX_ID_LENGTH, Id, Timestamp
from stream_rater.events.normalization import decode_leniently
from stream_rater.events.rating_range import MAX_INPUT_RATING, InputRating, format_range_error
from stream_rater.events.timestamps import (
    EPOCH,
    ImplausibleTimestampError,
    event_timestamp_to_microseconds,
    normalize_timestamp,
    to_datetime,
    to_epoch_microseconds,
)

MAX_COMMAND_BYTES = 1_000_000
MAX_COMMAND_ITEMS = 10_000
"""The maximum number of players in an `import`, or of game ids in a `void`."""
MAX_REBUILD_PART_BYTES = 640 << 10
MAX_REBUILD_PARTS = 16_384
MAX_GAMES_PLAYED = 1_000_000_000
MAX_DEVIATION = 10_000
DEFAULT_IMPORTED_GAME_COUNT = 30

Name = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
Deviation = Annotated[float, Meta(gt=0, le=MAX_DEVIATION)]
_VALID_MICROSECONDS = range(
    to_epoch_microseconds(EPOCH.replace(year=2)), to_epoch_microseconds(EPOCH.replace(year=9999))
)


class _StrictStruct(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Command(_StrictStruct, kw_only=True, tag_field="type"):
    command_id: Annotated[
        Name,
        Meta(description="Unique in its pool. A duplicate only returns the original result."),
    ]
    pool: Id
    asked_by: Annotated[Name, Meta(description="The requesting person or system.")]
    why: Annotated[str, Meta(min_length=1, max_length=2000)]  # The reason for the command.

    def __post_init__(self) -> None:
        self.pool = _normalize_id(self.pool)


class _PlayerCommand(_Command, kw_only=True):
    player: Id

    def __post_init__(self) -> None:
        super().__post_init__()
        self.player = _normalize_id(self.player)


class SetRating(_PlayerCommand, kw_only=True, tag="set"):
    """Set the rating of an existing or new player."""

    rating: InputRating
    deviation: Annotated[Deviation | None, Meta(description="Unchanged if omitted.")] = None
    peak: Annotated[
        InputRating | None,
        Meta(description="Replaces the peak rating, and any floor earned by it."),
    ] = None


class AdjustRating(_PlayerCommand, kw_only=True, tag="adjust"):
    """Add `points`, which may be negative, to a player's rating."""

    points: InputRating


class FixRating(_PlayerCommand, kw_only=True, tag="fix"):
    """Fix a bot's rating, so that its games change only its opponents' ratings."""

    rating: InputRating


class UnfixRating(_PlayerCommand, kw_only=True, tag="unfix"):
    """Let games change a fixed rating again."""


# The class name is public: it names a definition in the JSON Schema.
class LadderRow(_StrictStruct, gc=False):
    """One player of a rating import."""

    player: Id
    rating: InputRating
    deviation: Annotated[Deviation | None, Meta(description="Derived from `games` if omitted.")] = (
        None
    )
    games: Annotated[int, Meta(ge=0, le=MAX_GAMES_PLAYED)] = DEFAULT_IMPORTED_GAME_COUNT
    peak: InputRating | None = None
    last_game_at: Annotated[
        Timestamp | None, Meta(description="The time of the import if omitted.")
    ] = None

    def __post_init__(self) -> None:
        self.player = _normalize_id(self.player)
        self.last_game_at = _convert_timestamp(self.last_game_at, "last_game_at")


class ImportPlayers(_Command, kw_only=True, tag="import"):
    """Import players from another rating system."""

    players: Annotated[list[LadderRow], Meta(min_length=1, max_length=MAX_COMMAND_ITEMS)]
    overwrite: Annotated[bool, Meta(description="Replace existing ratings.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for player, count in Counter(row.player for row in self.players).most_common(1):
            if count > 1:
                raise ValueError(f"`players` lists {player!r} twice")


class VoidGames(_Command, kw_only=True, tag="void"):
    """Revert the rating deltas of games. Set `game_ids`, or `since` and optionally `until`."""

    game_ids: Annotated[list[Id], Meta(max_length=MAX_COMMAND_ITEMS)] = []
    since: Annotated[
        Timestamp | None, Meta(description="The inclusive lower bound of `finished_at`.")
    ] = None
    until: Annotated[
        Timestamp | None, Meta(description="The exclusive upper bound of `finished_at`.")
    ] = None
    dry_run: Annotated[bool, Meta(description="Only count the affected games and players.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.game_ids = list(dict.fromkeys(map(_normalize_id, self.game_ids)))
        self.since = since = _convert_timestamp(self.since, "since")
        self.until = until = _convert_timestamp(self.until, "until")
        if bool(self.game_ids) == bool(since) or (until and not since):
            raise ValueError("give either `game_ids`, or `since` and optionally `until`")
        if since and until and until <= since:
            raise ValueError("`until` must be later than `since`")


class BanPlayer(_PlayerCommand, kw_only=True, tag="ban"):
    """Void a player's games for all other players, and remove the player from the leaderboard."""

    since: Annotated[
        Timestamp | None, Meta(description="If omitted, the entire deduplication window.")
    ] = None
    dry_run: Annotated[bool, Meta(description="Only count the affected games and players.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.since = _convert_timestamp(self.since, "since")


class UnbanPlayer(_PlayerCommand, kw_only=True, tag="unban"):
    """Rate a player's new games again. Games that the ban voided stay voided."""


class ForgetPlayer(_PlayerCommand, kw_only=True, tag="forget"):
    """Remove a player from queries and history."""


class StartSeason(_Command, kw_only=True, tag="season"):
    """Archive the final standings, shrink ratings towards `middle`, and increase deviations."""

    ending: Annotated[Name, Meta(description="The name under which the ending season is archived.")]
    pull: Annotated[
        float,
        Meta(ge=0, le=1),
        Meta(description="The fraction of the distance to `middle` by which each rating moves."),
    ] = 0.25
    middle: Annotated[InputRating | None, Meta(description="The mean rating if omitted.")] = None
    widen: Annotated[
        float,
        Meta(ge=0, le=MAX_DEVIATION),
        Meta(description="Added to each deviation in quadrature."),
    ] = 60.0


class PromoteModel(_Command, kw_only=True, tag="promote"):
    """Make a shadow model live, and the live model a shadow model."""

    model: Name


class DeletePool(_Command, kw_only=True, tag="delete-pool"):
    """Delete a pool with its ratings, so that it does not count towards `max_pools`."""

    dry_run: Annotated[bool, Meta(description="Only count the pool's players and games.")] = False


class ResumePool(_Command, kw_only=True, tag="resume"):
    """Resume a halted pool: retry or skip the entry that failed, then apply the later entries."""

    offset: Annotated[
        int, Meta(ge=0, le=2**63 - 1, description="The ledger offset at which the pool is halted.")
    ]
    skip: Annotated[bool, Meta(description="Skip the failed entry instead of retrying it.")] = False


class BeginRebuild(_Command, kw_only=True, tag="rebuild-begin"):
    """Start buffering the pool's games and commands, to apply them to the rebuilt pool later."""


class _RebuildFollowUp(_Command, kw_only=True):
    rebuild: Annotated[Name, Meta(description="The `command_id` of the `rebuild-begin`.")]


class RebuildPart(_RebuildFollowUp, kw_only=True, tag="rebuild-part"):
    """One chunk of the serialized rebuilt pool, as of the start of the rebuild."""

    number: Annotated[int, Meta(ge=0, lt=MAX_REBUILD_PARTS)]
    data: Annotated[bytes, Meta(max_length=MAX_REBUILD_PART_BYTES)]


class SwitchToRebuild(_RebuildFollowUp, kw_only=True, tag="rebuild-switch"):
    """Apply the buffered entries to the rebuilt pool, and replace the live pool with it."""

    parts: Annotated[int, Meta(ge=1, le=MAX_REBUILD_PARTS)]
    other_settings: Annotated[
        bool,
        Meta(description="The rebuild used new settings instead of the historical ones."),
    ] = False


class AbandonRebuild(_RebuildFollowUp, kw_only=True, tag="rebuild-abandon"):
    """Discard the buffered entries and the chunks of a rebuild."""


# Not a `type` statement, which would become a nested union in the published schema.
RebuildCommand = BeginRebuild | RebuildPart | SwitchToRebuild | AbandonRebuild
type Command = (
    SetRating
    | AdjustRating
    | FixRating
    | UnfixRating
    | ImportPlayers
    | VoidGames
    | BanPlayer
    | UnbanPlayer
    | ForgetPlayer
    | StartSeason
    | PromoteModel
    | DeletePool
    | ResumePool
    | RebuildCommand
)


class CommandResult(Struct, kw_only=True):
    """The result of a command. The key is `command_id`."""

    command_id: str
    pool: str
    type: str
    asked_by: str
    why: str
    at: Annotated[datetime, Meta(description="When the command was appended to the ledger.")]
    status: Literal["applied", "refused"]  # `refused` is the public name for rejected.
    message: Annotated[
        str, Meta(description="A summary of the effect, or the reason for the rejection.")
    ]
    changes: Annotated[int, Meta(description="The number of rating-changed events caused.")] = 0
    counts: Annotated[dict[str, int], Meta(description="The counts in `message`, by name.")] = {}
    repeated: Annotated[
        bool,
        Meta(description="True if the command was a duplicate, and this is the original result."),
    ] = False


_decoder: msgspec.json.Decoder[Command] = msgspec.json.Decoder(Command)


def decode_command(value: bytes) -> Command:
    """Decode and validate the JSON in `value`.

    Raises `msgspec.DecodeError` if it is malformed, or the subclass `ValidationError` if invalid.

    >>> decode_command(b'''{"type": "ban", "command_id": "c1", "pool": "blitz", "player": 7,
    ...                     "asked_by": "moderation", "why": "engine use"}''').player
    '7'
    """
    if len(value) > MAX_COMMAND_BYTES:
        raise msgspec.ValidationError(f"a command may have at most {MAX_COMMAND_BYTES} bytes")
    try:
        command = decode_leniently(value, _decoder.decode, Command)
        _validate_timestamps(command)
        validate_ratings(command)
    except ImplausibleTimestampError as error:
        raise msgspec.ValidationError(str(error)) from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise msgspec.DecodeError(str(error)) from error
    return command


def validate_ratings(command: Command) -> None:
    """Raise `msgspec.ValidationError` if a rating in the new `command` is out of range, or NaN."""
    for struct in _list_structs(command):
        for field_name in ("rating", "peak", "points", "middle"):
            value = getattr(struct, field_name, None)
            if value is not None and not abs(value) <= MAX_INPUT_RATING:
                player_id = getattr(struct, "player", None)
                raise msgspec.ValidationError(format_range_error(field_name, value, player_id))


def get_command_type(command: Command) -> str:
    return str(command.__struct_config__.tag)


def _normalize_id(raw_id: str | int) -> str:
    if len(text := str(raw_id)) > MAX_ID_LENGTH:
        raise ValueError(f"an id has more than {MAX_ID_LENGTH} characters")
    return text


def _validate_timestamps(command: Command) -> None:
    """Reject default times. `__post_init__` cannot, because it also runs on stored commands."""
    for struct in _list_structs(command):
        for field_name in struct.__struct_fields__:
            if isinstance(value := getattr(struct, field_name), datetime):
                normalize_timestamp(value, field_name)


def _list_structs(command: Command) -> Sequence[Struct]:
    return command.players if isinstance(command, ImportPlayers) else [command]


def _convert_timestamp(timestamp: datetime | float | None, field_name: str) -> datetime | None:
    if timestamp is None:
        return None
    # A stored command has only datetimes, so the rule for numbers cannot change a replay.
    if not isinstance(timestamp, datetime) or timestamp.year == MINYEAR:
        timestamp = normalize_timestamp(timestamp, field_name)
    if (microseconds := event_timestamp_to_microseconds(timestamp)) not in _VALID_MICROSECONDS:
        raise ValueError("a timestamp is outside the years 2 to 9998")
    return to_datetime(microseconds)
