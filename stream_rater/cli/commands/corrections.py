"""The corrections that send a single command event. Each option is named after an event field."""

from typing import Annotated

import typer
from typer import Argument, Option

from stream_rater.cli.options.correction import (
    CommandOptions,
    CorrectionOptions,
    DryRunOption,
    with_command_options,
    with_correction_options,
)
from stream_rater.errors import UserError

commands = typer.Typer()

PlayerArgument = Annotated[str, Argument(help="Id of the player.")]
RatingOption = Annotated[float, Option("--rating", help="New rating of the player.")]
_SINCE_HELP = "Void the games that finished at or after this time, as in 2026-03-01T12:00:00Z."


@commands.command("set")
@with_correction_options
def run_set_command(
    player: PlayerArgument,
    correction_options: CorrectionOptions,
    rating: RatingOption,
    deviation: Annotated[
        float | None,
        Option(
            "--deviation",
            help="New rating deviation. "
            "Default: unchanged, or the pool's initial deviation for a new player.",
        ),
    ] = None,
    peak: Annotated[
        float | None,
        Option(
            "--peak",
            help="New peak rating, from which a rating floor may be derived. "
            "Default: unchanged, unless the new rating is higher.",
        ),
    ] = None,
) -> None:
    """Set the rating of an existing or new player."""
    correction_options.execute_correction(
        "set", player=player, rating=rating, deviation=deviation, peak=peak
    )


@commands.command("adjust")
@with_correction_options
def run_adjust_command(
    player: PlayerArgument,
    correction_options: CorrectionOptions,
    points: Annotated[
        float, Option("--points", help="Rating points to add. A negative value subtracts points.")
    ],
) -> None:
    """Add points to a player's rating, or subtract them."""
    correction_options.execute_correction("adjust", player=player, points=points)


@commands.command("fix")
@with_correction_options
def run_fix_command(
    player: PlayerArgument, correction_options: CorrectionOptions, rating: RatingOption
) -> None:
    """Fix a player's rating at a constant value.

    Intended for bots: the player's games change only the other participants' ratings.
    """
    correction_options.execute_correction("fix", player=player, rating=rating)


@commands.command("unfix")
@with_correction_options
def run_unfix_command(player: PlayerArgument, correction_options: CorrectionOptions) -> None:
    """Let games change a fixed rating again."""
    correction_options.execute_correction("unfix", player=player)


@commands.command("void")
@with_correction_options
def run_void_command(
    correction_options: CorrectionOptions,
    game_ids: Annotated[
        list[str] | None, Argument(help="Ids of the games to void. Alternatively, pass --since.")
    ] = None,
    since: Annotated[str | None, Option("--since", help=_SINCE_HELP)] = None,
    until: Annotated[
        str | None,
        Option(
            "--until",
            help="With --since, void only the games that finished before this time. "
            "Default: no upper limit.",
        ),
    ] = None,
    dry_run: DryRunOption = False,
) -> None:
    """Revert the rating deltas of games, by id or by time range."""
    correction_options.execute_correction(
        "void", game_ids=game_ids or [], since=since, until=until, dry_run=dry_run
    )


@commands.command("ban")
@with_correction_options
def run_ban_command(
    player: PlayerArgument,
    correction_options: CorrectionOptions,
    since: Annotated[
        str | None,
        Option(
            "--since",
            help=f"{_SINCE_HELP} Default: all of the player's games in the deduplication window.",
        ),
    ] = None,
    dry_run: DryRunOption = False,
) -> None:
    """Ban a player, and void their games.

    Reverts the rating deltas of opponents and teammates, and removes the player from the
    leaderboard. The player's games are not rated until `unban`.
    """
    correction_options.execute_correction("ban", player=player, since=since, dry_run=dry_run)


@commands.command("unban")
@with_correction_options
def run_unban_command(player: PlayerArgument, correction_options: CorrectionOptions) -> None:
    """Lift a player's ban.

    New games are rated again. The games that the ban voided stay voided.
    """
    correction_options.execute_correction("unban", player=player)


@commands.command("forget")
@with_correction_options
def run_forget_command(player: PlayerArgument, correction_options: CorrectionOptions) -> None:
    """Remove a player from queries and history.

    The player's id remains in the ledger.
    """
    correction_options.execute_correction("forget", player=player)


@commands.command("season")
@with_correction_options
def run_season_command(
    correction_options: CorrectionOptions,
    ending: Annotated[
        str,
        Option(
            "--ending", help="Name of the ending season, under which its standings are archived."
        ),
    ],
    pull: Annotated[
        float | None,
        Option(
            "--pull",
            help="Fraction of its distance to --middle by which each rating moves. Default: 0.25.",
        ),
    ] = None,
    middle: Annotated[
        float | None,
        Option("--middle", help="Rating towards which all ratings move. Default: the mean rating."),
    ] = None,
    widen: Annotated[
        float | None,
        Option("--widen", help="Points added in quadrature to each deviation. Default: 60."),
    ] = None,
) -> None:
    """Start a new season.

    Archives the standings, moves the ratings towards --middle, and increases the deviations.
    """
    correction_options.execute_correction(
        "season", ending=ending, pull=pull, middle=middle, widen=widen
    )


@commands.command("promote")
@with_correction_options
def run_promote_command(
    model: Annotated[str, Argument(help="Name of one of the pool's shadow models.")],
    correction_options: CorrectionOptions,
) -> None:
    """Make a shadow model the live model.

    The previous live model becomes a shadow model.
    """
    correction_options.execute_correction("promote", model=model)


@commands.command("resume")
@with_correction_options
def run_resume_command(
    correction_options: CorrectionOptions,
    offset: Annotated[
        int, Option("--offset", help="Ledger offset at which the pool is halted, from `check`.")
    ],
    skip: Annotated[
        bool, Option("--skip", help="Skip the entry that failed, instead of retrying it.")
    ] = False,
) -> None:
    """Resume a pool that an unexpected error has halted.

    Retries or skips the entry that failed, and then applies the pool's later games and commands.
    """
    correction_options.execute_correction("resume", offset=offset, skip=skip)


@commands.command("delete-pool")
@with_command_options
def run_delete_pool_command(
    pools: Annotated[list[str], Argument(help="Names of the pools to delete.")],
    command_options: CommandOptions,
    dry_run: DryRunOption = False,
) -> None:
    """Delete pools, with their ratings and history.

    A deleted pool does not count towards `max_pools`. This cannot be undone.
    """
    rejections = []
    for result in command_options.execute_for_pools(
        list(dict.fromkeys(pools)), "delete-pool", dry_run=dry_run
    ):
        try:
            command_options.print_result(result)
        except UserError as error:
            rejections.append(str(error))
    if rejections:
        raise UserError("\n".join(rejections))
