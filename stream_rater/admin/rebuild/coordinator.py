"""The client side of a rebuild, which recomputes a pool without its voided games.

The replay runs in this process, so it blocks no worker. The switch then replaces the live pool,
which the worker holds, with the rebuilt pool.
"""

import contextlib

from stream_rater.admin.corrections.command_client import (
    CommandClient,
    CommandContext,
    open_command_client,
    require_applied,
)
from stream_rater.admin.rebuild.preview import RebuildPreview, compute_rebuild_preview
from stream_rater.admin.rebuild.replay import RebuildPlan, RebuildPlanner, RebuildReplay
from stream_rater.engine.commands.rebuilt_pool import serialize_pool
from stream_rater.engine.config.settings import PoolSettings
from stream_rater.engine.entries import CommandEntry
from stream_rater.errors import UserError
from stream_rater.events.commands import MAX_REBUILD_PART_BYTES, CommandResult
from stream_rater.kafka.errors import KAFKA_ERRORS
from stream_rater.ledger.checkpoint import Halt, LedgerCursor
from stream_rater.ledger.halts import HaltLog
from stream_rater.ledger.kafka_storage import KafkaLedgerReader
from stream_rater.ledger.replay import iterate_in_apply_order
from stream_rater.progress import ProgressCallback


class RebuildCoordinator:
    """Rebuilds one pool: call `compute_preview`, and then, at any later time, `switch_pool`."""

    def __init__(
        self,
        context: CommandContext,
        override_settings: PoolSettings | None,
        rebuild_id: str | None,
    ) -> None:
        """`override_settings` replace the settings of all past games.

        `rebuild_id` is the id of the `rebuild-begin` command, and is random if None.
        """
        self._context = context
        self._override_settings = override_settings
        self._begin_command = context.create_command("rebuild-begin", rebuild_id)
        self._replay: RebuildReplay
        self._cursor = LedgerCursor(0)
        """The point up to which the ledger is replayed."""
        self._pool_halts: list[Halt] | None = None
        """The pool's halts when the replay started."""

    async def compute_preview(self, progress: ProgressCallback) -> RebuildPreview:
        """Replay the ledger, and compare the rebuilt pool with the live pool. Sends no command.

        Raises `UserError` if the ledger is trimmed, or the pool is halted or does not exist.
        """
        async with open_command_client(self._context, progress) as client:
            reader = client.ledger_reader
            start_offset, end_offset = await reader.get_ledger_offsets()
            if start_offset:
                raise UserError(
                    "a rebuild requires the complete ledger, "
                    f"but the pool's partition is trimmed to offset {start_offset}"
                )
            self._pool_halts = None
            plan = await self._create_plan(reader, end_offset, progress)
            self._replay, self._cursor = RebuildReplay(plan), LedgerCursor(0)
            await self._replay_until(reader, end_offset, progress)
        return compute_rebuild_preview(self._replay.live_pool, self._replay.rebuilt_pool)

    async def switch_pool(self, progress: ProgressCallback) -> CommandResult:
        """Send the rebuilt pool to the service, and return the result of `rebuild-switch`.

        Abandons the rebuild after any failure before the switch. Raises `UserError` if a command
        is rejected.
        """
        rebuild_id = self._begin_command.command_id
        async with open_command_client(self._context, progress) as client:
            # The live pool buffers every game after `rebuild-begin`, so catch up before sending it.
            await self._replay_to_end(client.ledger_reader, progress)
            try:
                # The public field `repeated` is true if the command is a duplicate.
                if require_applied(await client.execute_command(self._begin_command)).repeated:
                    raise UserError(
                        f"rebuild id {rebuild_id!r} was already used; pass another --id"
                    )
                await self._replay_to_end(client.ledger_reader, progress)
                part_count = await self._send_parts(client, progress)
            except BaseException:
                with contextlib.suppress(*KAFKA_ERRORS):  # The rebuild also expires by itself.
                    await client.send_command(
                        self._context.create_command("rebuild-abandon", rebuild=rebuild_id)
                    )
                raise
            switch_command = self._context.create_command(
                "rebuild-switch",
                rebuild=rebuild_id,
                parts=part_count,
                other_settings=self._override_settings is not None,
            )
            return require_applied(await client.execute_command(switch_command))

    async def _read_halt_log(self, reader: KafkaLedgerReader) -> HaltLog:
        """Return the partition's halts.

        Raises `UserError` if the pool is halted, or was halted after the replay started.
        """
        checkpoint = await reader.read_checkpoint()
        if checkpoint and (open_halt := checkpoint.get_open_halt(self._context.pool)):
            raise UserError(open_halt.describe_failure())
        halts = checkpoint.halts if checkpoint else ()
        pool_halts = [halt for halt in halts if halt.pool == self._context.pool]
        if self._pool_halts not in (None, pool_halts):
            raise UserError(
                f"pool {self._context.pool!r} was halted during the rebuild; run it again"
            )
        self._pool_halts = pool_halts
        return HaltLog(halts)

    async def _create_plan(
        self, reader: KafkaLedgerReader, end_offset: int, progress: ProgressCallback
    ) -> RebuildPlan:
        planner = RebuildPlanner(self._context.pool)
        halt_log = await self._read_halt_log(reader)
        async for micro_batch in iterate_in_apply_order(
            reader, LedgerCursor(0), LedgerCursor(end_offset, end_offset), halt_log
        ):
            if (entry := halt_log.select_entry(micro_batch, None)) is not None:
                planner.apply_entry(entry)
            progress("reading the ledger", micro_batch.records[-1].offset + 1, end_offset)
        return planner.create_plan(self._override_settings)

    async def _replay_to_end(self, reader: KafkaLedgerReader, progress: ProgressCallback) -> None:
        await self._replay_until(reader, (await reader.get_ledger_offsets()).end, progress)

    async def _replay_until(
        self, reader: KafkaLedgerReader, end_offset: int, progress: ProgressCallback
    ) -> None:
        """Continue the replay up to `end_offset`, or to this rebuild's `rebuild-begin` command.

        The live pool buffers the entries after that command, and applies them at the switch.
        """
        halt_log = await self._read_halt_log(reader)
        end = LedgerCursor(end_offset, end_offset)
        micro_batches = iterate_in_apply_order(reader, self._cursor, end, halt_log)
        async with contextlib.aclosing(micro_batches):
            async for micro_batch in micro_batches:
                entry = halt_log.select_entry(micro_batch, None)
                if isinstance(entry, CommandEntry) and entry.command == self._begin_command:
                    return
                try:
                    if entry is not None:
                        self._replay.apply_entry(entry)
                except BaseException:
                    del self._replay  # Its pool is partially updated, and must never be sent.
                    raise
                self._cursor = micro_batch.advance_cursor(self._cursor)
                progress("recomputing ratings", self._cursor.offset, end_offset)

    async def _send_parts(self, client: CommandClient, progress: ProgressCallback) -> int:
        """Send the serialized rebuilt pool as `rebuild-part` commands, and return their number."""
        serialized_pool = serialize_pool(self._replay.rebuilt_pool)
        byte_offsets = range(0, len(serialized_pool), MAX_REBUILD_PART_BYTES)
        commands = (
            self._context.create_command(
                "rebuild-part",
                rebuild=self._begin_command.command_id,
                number=index,
                data=serialized_pool[byte_offset : byte_offset + MAX_REBUILD_PART_BYTES],
            )
            for index, byte_offset in enumerate(byte_offsets)
        )
        applied_count = 0
        async for result in client.execute_commands(commands):
            require_applied(result)
            applied_count += 1
            progress("sending the rebuilt pool", applied_count, len(byte_offsets))
        return applied_count
