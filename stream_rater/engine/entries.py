"""The types of ledger entry. They carry every input that affects a rating.

The tags and the field name `at` are stored in the ledger, so they cannot change. Timestamps are
microseconds since the Unix epoch.

`excluded_pools` and `outcome` are set when an entry is read, from the halts in the checkpoint. Only
`copy-ledger` stores them.
"""

from typing import Literal

from msgspec import Struct, field

from stream_rater.batches.game_batch import GameBatch
from stream_rater.engine.config.settings import Configuration
from stream_rater.events.commands import Command


class ConfigEntry(Struct, frozen=True, omit_defaults=True, tag="Configure"):
    """A configuration, which takes effect if its revision is higher than the shard's."""

    configuration: Configuration
    timestamp_microseconds: int = field(name="at")
    keeps_fingerprints: bool = False
    """Turns on `Shard.keeps_fingerprints`, whatever the revision. Release 0.1.0 omits the field."""
    excluded_pools: tuple[str, ...] = ()


class TickEntry(Struct, frozen=True, omit_defaults=True, tag="Tick"):
    """The current time, so that idle pools close their calibration windows and rebuilds expire."""

    timestamp_microseconds: int = field(name="at")
    excluded_pools: tuple[str, ...] = ()
    only_cancels_rebuilds: bool = False
    """If set, the tick cancels every open rebuild, and has no other effect.

    `copy-ledger` writes one where the rebuilds of the source partition exceeded their shared limit.
    """


class CommandEntry(Struct, frozen=True, omit_defaults=True, tag="Correct"):
    """A rating command, with the time at which it entered the ledger."""

    command: Command
    timestamp_microseconds: int = field(name="at")
    outcome: tuple[Literal["applied", "refused"], str] | None = None
    """The status and the message of the result. If set, no handler runs."""


type ControlEntry = ConfigEntry | TickEntry | CommandEntry
"""Any entry that is not a game batch."""

type LedgerEntry = GameBatch | ControlEntry
