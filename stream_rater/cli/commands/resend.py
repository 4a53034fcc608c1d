"""The `resend` command."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from stream_rater.cli.options.cluster import run_async, with_cluster_options
from stream_rater.errors import UserError
from stream_rater.events.rejection import Reason
from stream_rater.kafka.config import ClusterConfig

if TYPE_CHECKING:
    from stream_rater.admin.resend import DeadLetterFilter

commands = typer.Typer()


@commands.command("resend")
@with_cluster_options
def run_resend_command(
    cluster: ClusterConfig,
    reasons: Annotated[
        list[Reason] | None,
        Option("--reason", help="Select the dead letters with this reason. Repeatable."),
    ] = None,
    pool: Annotated[
        str | None, Option("--pool", help="Select only the dead letters of this pool.")
    ] = None,
    since: Annotated[
        str | None,
        Option(
            "--since",
            help="Select only records rejected at or after this time, as in 2026-03-01T12:00:00Z.",
        ),
    ] = None,
    rate_if_late: Annotated[
        bool,
        Option(
            "--rate-if-late",
            help="Confirm that the selected `too_late` games were never rated. "
            "Required to resend them.",
        ),
    ] = False,
    print_only: Annotated[
        bool,
        Option(
            "--show",
            help="Print the selected dead letters that have not been resent as JSON lines, "
            "and send none.",
        ),
    ] = False,
) -> None:
    """Resend dead letters to their input topic.

    Each is resent at most once. Without --reason, counts them by reason, and sends none.
    """
    from stream_rater.admin.resend import DeadLetterFilter, ResendStatus, resend_dead_letters

    min_timestamp_seconds = 0 if since is None else _parse_since_option(since)
    selection = DeadLetterFilter(reasons or list(Reason), pool, min_timestamp_seconds)
    if rate_if_late and Reason.TOO_LATE not in (reasons or ()):
        raise UserError("--rate-if-late requires --reason too_late")
    if print_only:
        run_async(_print_dead_letters(cluster, selection))
        return
    if not reasons:
        run_async(_print_dead_letter_counts(cluster, selection))
        return
    if Reason.TOO_LATE in reasons and not rate_if_late:
        raise UserError(
            "a `too_late` game may already have been rated, and would then be rated twice; "
            "if these games were never rated, add --rate-if-late"
        )
    counts = run_async(resend_dead_letters(cluster, selection))
    resent_count = counts.pop(ResendStatus.PENDING, 0)
    skipped_counts = [f"{count:,} {status}" for status, count in counts.items()]
    print("; ".join([f"resent {resent_count:,}", *skipped_counts]))


def _parse_since_option(text: str) -> float:
    """Return `text`, in any form that an event's timestamp may have, in epoch seconds."""
    import msgspec

    from stream_rater.events.game_finished import Timestamp
    from stream_rater.events.normalization import parse_timestamp_value
    from stream_rater.events.timestamps import (
        ImplausibleTimestampError,
        event_timestamp_to_microseconds,
        normalize_timestamp,
    )

    try:
        timestamp = msgspec.convert(parse_timestamp_value(text, "--since"), Timestamp)
        return event_timestamp_to_microseconds(normalize_timestamp(timestamp, "--since")) / 1e6
    except ImplausibleTimestampError as error:
        raise UserError(str(error)) from error
    except msgspec.ValidationError as error:
        raise UserError(f"`--since`: {error}") from error


async def _print_dead_letter_counts(cluster: ClusterConfig, selection: DeadLetterFilter) -> None:
    from stream_rater.admin.resend import ResendStatus, read_dead_letters
    from stream_rater.reporting.tables import TextTable
    from stream_rater.reporting.terminal import print_tables

    counts_by_reason: dict[Reason, Counter[ResendStatus]] = defaultdict(Counter)
    async for dead_letter, status in read_dead_letters(cluster, selection):
        counts_by_reason[dead_letter.rejection.reason][status] += 1
    statuses = list(ResendStatus)
    if not any(counts[ResendStatus.UNCONFIRMED] for counts in counts_by_reason.values()):
        statuses.remove(ResendStatus.UNCONFIRMED)
    rows = [
        (reason, *(f"{counts_by_reason[reason][status]:,}" for status in statuses))
        for reason in sorted(counts_by_reason)
    ]
    caption = "Nothing was sent. Select the dead letters to resend with --reason."
    print_tables([TextTable("", ("reason", *statuses), rows, caption)])


async def _print_dead_letters(cluster: ClusterConfig, selection: DeadLetterFilter) -> None:
    from msgspec.structs import asdict

    from stream_rater.admin.resend import ResendStatus, read_dead_letters
    from stream_rater.reporting.terminal import print_json

    async for dead_letter, status in read_dead_letters(cluster, selection):
        if status is not ResendStatus.ALREADY_RESENT:
            value = (dead_letter.original_record.value or b"").decode(errors="backslashreplace")
            print_json(asdict(dead_letter.rejection) | {"status": status, "value": value})
