"""The options, the execution and the output that all correction commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from stream_rater.cli.options.cluster import run_async, with_cluster_options
from stream_rater.cli.options.groups import CommandFunction, create_option_group
from stream_rater.errors import UserError
from stream_rater.kafka.config import ClusterConfig

if TYPE_CHECKING:
    from stream_rater.admin.corrections.command_client import CommandContext
    from stream_rater.events.commands import CommandResult

DryRunOption = Annotated[
    bool, Option("--dry-run", help="Report the effect of the command, and change no rating.")
]


@dataclass(frozen=True, kw_only=True)
class CommandOptions:
    """The options for sending commands. Every field except `cluster` declares one flag."""

    cluster: ClusterConfig
    why: Annotated[
        str | None,
        Option(
            "--why",
            help="Reason for the correction, stored permanently in the ledger. "
            "Required, except in a dry run.",
        ),
    ] = None
    asked_by: Annotated[
        str | None,
        Option(
            "--asked-by",
            envvar=["STREAM_RATER_ASKED_BY", "USER"],
            help="Person or system that requests the correction, stored permanently in the ledger. "
            "Required, except in a dry run.",
        ),
    ] = None
    command_id: Annotated[
        str | None,
        Option(
            "--id",
            help="Idempotency key: a command with the same id is not applied again. "
            "Default: random, or for `import`, derived from the file's players.",
        ),
    ] = None
    timeout_seconds: Annotated[
        float,
        Option(
            "--timeout",
            min=0.1,
            help="Seconds to wait for the result, or for consumer lag that is not decreasing.",
        ),
    ] = 60
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False

    def create_context(self, pool: str, dry_run: bool) -> CommandContext:
        """Return the cluster, the timeout, and the fields that every command carries.

        Raises `UserError` if `why` or `asked_by` is missing, unless `dry_run` is set.
        """
        from stream_rater.admin.corrections.command_client import CommandContext

        if not (self.why or dry_run):
            raise UserError("--why is required: the ledger stores the reason for each correction")
        if not (self.asked_by or dry_run):
            raise UserError("--asked-by is required: the ledger stores each correction's requester")
        asked_by, why = self.asked_by or "unknown", self.why or "a dry run"
        return CommandContext(self.cluster, pool, asked_by, why, self.timeout_seconds)

    def execute_for_pools(
        self, pools: Sequence[str], command_type: str, **fields: Any
    ) -> list[CommandResult]:
        """Send the same command to each of `pools`. `fields` that are None keep their defaults."""
        from stream_rater.admin.corrections.command_client import open_command_client
        from stream_rater.reporting.terminal import open_progress_bar

        fields = {name: value for name, value in fields.items() if value is not None}
        dry_run = fields.get("dry_run", False)
        contexts = [self.create_context(pool, dry_run) for pool in pools]
        # A dry run gets a random id, so that --id remains unused for the real command.
        command_id = None if dry_run else self.command_id
        commands = [
            context.create_command(command_type, command_id, **fields) for context in contexts
        ]

        async def execute_commands() -> list[CommandResult]:
            with open_progress_bar() as progress:
                async with open_command_client(contexts[0], progress, pools) as client:
                    return [result async for result in client.execute_commands(commands)]

        return run_async(execute_commands())

    def print_result(self, result: CommandResult) -> None:
        """Print `result`, and raise `UserError` if the command was rejected."""
        from stream_rater.admin.corrections.command_client import require_applied
        from stream_rater.reporting.terminal import escape_unprintable, print_json, print_text

        if self.as_json:
            print_json(result)
        require_applied(result)
        if not self.as_json:
            line = f"{result.message} (id {result.command_id})"
            # `repeated` is the public name for a duplicate: this command id was already used.
            if result.repeated:
                line = f"already applied at {result.at:%Y-%m-%d %H:%M} UTC: {line}"
            print_text(escape_unprintable(line))


@dataclass(frozen=True, kw_only=True)
class CorrectionOptions(CommandOptions):
    """The options of a command that corrects one pool."""

    pool: Annotated[str, Option("--pool", help="Name of the pool to correct.")]

    def to_command_context(self, dry_run: bool = False) -> CommandContext:
        return self.create_context(self.pool, dry_run)

    def execute_correction(self, command_type: str, **fields: Any) -> None:
        """Send one command as `execute_for_pools` does, and print its result."""
        self.print_result(*self.execute_for_pools([self.pool], command_type, **fields))


def with_command_options(command: CommandFunction) -> CommandFunction:
    """Replace the parameter `command_options` of `command` with those options."""
    return with_cluster_options(create_option_group("command_options", CommandOptions)(command))


def with_correction_options(command: CommandFunction) -> CommandFunction:
    """Replace the parameter `correction_options` of `command` with the correction options."""
    return with_cluster_options(
        create_option_group("correction_options", CorrectionOptions)(command)
    )
