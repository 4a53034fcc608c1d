"""Idempotent command dispatch: a command is applied once, and every delivery gets a result."""

from collections.abc import Iterable
from typing import Literal

from stream_rater.engine.apply_result import ApplyResult
from stream_rater.engine.commands.delete_pool import delete_pool
from stream_rater.engine.commands.promote_model import promote_model
from stream_rater.engine.commands.rebuild import (
    abandon_rebuild,
    add_rebuild_part,
    begin_rebuild,
    switch_to_rebuild,
)
from stream_rater.engine.commands.replayable import (
    REPLAYABLE_COMMAND_HANDLERS,
    CommandHandler,
    create_change_cause,
)
from stream_rater.engine.commands.result import CommandEffect, CommandRejectedError
from stream_rater.engine.entries import CommandEntry
from stream_rater.engine.pool.command_results import CommandResults
from stream_rater.engine.pool.pool import Pool
from stream_rater.events.commands import (
    AbandonRebuild,
    BeginRebuild,
    Command,
    CommandResult,
    DeletePool,
    FixRating,
    ImportPlayers,
    PromoteModel,
    RebuildPart,
    ResumePool,
    SetRating,
    SwitchToRebuild,
    VoidGames,
    get_command_type,
)
from stream_rater.events.timestamps import to_datetime

_COMMAND_HANDLERS: dict[type, CommandHandler] = REPLAYABLE_COMMAND_HANDLERS | {
    PromoteModel: promote_model,
    DeletePool: delete_pool,
    BeginRebuild: begin_rebuild,
    SwitchToRebuild: switch_to_rebuild,
    AbandonRebuild: abandon_rebuild,
}


def dispatch_command(
    pool: Pool, entry: CommandEntry, sequence_number: int, shard_pools: Iterable[Pool]
) -> ApplyResult:
    """Apply or reject `entry`'s command, whose id is new, and record its result in `pool`."""
    command, cause = entry.command, create_change_cause(entry, sequence_number)
    try:
        if isinstance(command, RebuildPart):  # Its limit depends on the rebuilds of other pools.
            effect = add_rebuild_part(pool, command, cause, shard_pools)
        else:
            effect = _COMMAND_HANDLERS[type(command)](pool, command, cause)
    except CommandRejectedError as error:
        result = reject_command(entry, str(error))
    else:
        result = _build_apply_result(entry, "applied", effect)
        if pool.rebuild_buffer and type(command) in REPLAYABLE_COMMAND_HANDLERS:
            pool.buffer_entry(entry)
    pool.command_results.record_result(command, result.command_results[0])
    return result


def handle_known_command_id(results: CommandResults, entry: CommandEntry) -> ApplyResult:
    """Return the result of a command whose id is in `results`. The command is not applied.

    A duplicate gets the recorded result, even if that is a rejection. A different command that
    reuses the id is rejected, and that result is not recorded.
    """
    if duplicate_result := results.get_duplicate_result(entry.command):
        return ApplyResult(command_results=[duplicate_result])
    return reject_command(entry, "another command of this pool has the same `command_id`")


def build_decided_result(entry: CommandEntry) -> ApplyResult | None:
    """Return the result of a command that the pool's halts decide, or None if a handler does."""
    if entry.outcome:
        status, message = entry.outcome
        return _build_apply_result(entry, status, CommandEffect(message))
    if isinstance(entry.command, ResumePool):
        return reject_command(
            entry,
            f"the pool's first halt is not at ledger offset {entry.command.offset}, or it is at a "
            "tick or at new settings, which require `skip`; run `check`",
        )
    return None


def reject_command(entry: CommandEntry, message: str) -> ApplyResult:
    """Return the result of a rejected command, whose public status is `refused`."""
    return _build_apply_result(entry, "refused", CommandEffect(message))


def can_create_pool(command: Command) -> bool:
    """Return whether `command` is meaningful before a pool's first game, and so creates it."""
    if isinstance(command, VoidGames):
        return bool(command.game_ids) and not command.dry_run
    return isinstance(command, SetRating | FixRating | ImportPlayers)


def is_pool_deletion(command: Command) -> bool:
    return isinstance(command, DeletePool) and not command.dry_run


def _build_apply_result(
    entry: CommandEntry, status: Literal["applied", "refused"], effect: CommandEffect
) -> ApplyResult:
    command = entry.command
    change_batches = [changes for changes in effect.change_batches if changes.change_count]
    command_result = CommandResult(
        command_id=command.command_id,
        pool=str(command.pool),
        type=get_command_type(command),
        asked_by=command.asked_by,
        why=command.why,
        at=to_datetime(entry.timestamp_microseconds),
        status=status,
        message=effect.message,
        changes=sum(changes.change_count for changes in change_batches),
        counts=effect.counts,
    )
    return ApplyResult(change_batches, effect.calibration_metrics, command_results=[command_result])
