"""The rebuilt pool, which replays the live pool's history without the voided games.

Only the live pool decides which games are duplicates and which commands are applied. Both pools
share one `player_index`, so a player has the same row in both.
"""

import contextlib
import io

import msgspec
import numpy as np

from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.npz_archive import read_npz_archive
from stream_rater.engine.commands.rebuilt_values import validate_rebuilt_values
from stream_rater.engine.commands.replayable import REPLAYABLE_COMMAND_HANDLERS, create_change_cause
from stream_rater.engine.commands.result import CommandRejectedError
from stream_rater.engine.config.settings import PoolSettings
from stream_rater.engine.entries import CommandEntry
from stream_rater.engine.pool.batch_context import BatchContext
from stream_rater.engine.pool.components import StateTables
from stream_rater.engine.pool.migration import migrate_model_tables
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.pool.validation import flatten_state, validate_rating_state
from stream_rater.events.envelopes import MAX_REJECTION_MESSAGE_LENGTH

MAX_MANIFEST_BYTES = 1 << 20

_DECODE_ERRORS = (ValueError, LookupError, RecursionError)
"""The errors that reject a `rebuild-switch` command. They depend only on the serialized pool.

A failed allocation must not reject the command, because a replay with more memory would apply it.
"""


class _Manifest(msgspec.Struct, forbid_unknown_fields=True):
    """The description of a serialized pool. Its JSON keys are stored, and must not change."""

    settings: PoolSettings
    table_keys: list[tuple[str, str]] = msgspec.field(name="labels")
    """The component name and the table name of each array in the archive, in order."""


def create_rebuilt_pool(live_pool: Pool, settings: PoolSettings) -> Pool:
    """Return a pool with no ratings that shares the `player_index` of `live_pool`."""
    rebuilt_pool = Pool(live_pool.name, settings)
    rebuilt_pool.player_index = live_pool.player_index
    return rebuilt_pool


def apply_to_rebuilt_pool(rebuilt_pool: Pool, entry: GameBatch | CommandEntry) -> None:
    """Apply games that the live pool has accepted, or a command that a rebuild must apply again."""
    if isinstance(entry, GameBatch):
        game_attributes = entry.game_attributes.copy()
        # The live pool accepted these games, so the rebuilt pool must not reject them as late.
        game_attributes["rate_if_late"] = True
        context = BatchContext(entry._replace(game_attributes=game_attributes), 0)
        rebuilt_pool.rate_games(context, np.arange(entry.game_count))
        return
    handler = REPLAYABLE_COMMAND_HANDLERS[type(entry.command)]
    # The rebuilt pool may reject the command, such as `adjust` if all the player's games are void.
    with contextlib.suppress(CommandRejectedError):
        handler(rebuilt_pool, entry.command, create_change_cause(entry, 0))


def serialize_pool(rebuilt_pool: Pool) -> bytes:
    """Return the settings and the rating state of `rebuilt_pool` as a NumPy `.npz` archive."""
    tables = flatten_state(rebuilt_pool.export_rating_state())
    manifest = msgspec.json.encode(_Manifest(rebuilt_pool.settings, list(tables)))
    archive = io.BytesIO()
    np.savez(archive, *tables.values(), manifest=np.frombuffer(manifest, np.uint8))
    return archive.getvalue()


def deserialize_pool(live_pool: Pool, data: bytes) -> Pool:
    """Return the rebuilt pool in the archive `data`, sharing the `player_index` of `live_pool`.

    Raises `CommandRejectedError` if the archive is corrupt, or its tables are inconsistent or out
    of range. They are validated here because kernels check neither array bounds nor values.
    """
    try:
        settings, state = _read_state(data)
        rebuilt_pool = Pool(live_pool.name, settings)
        components = rebuilt_pool.list_rebuilt_components()
        migrate_model_tables(state, components)
        validate_rating_state(state, components, live_pool.player_index.string_count)
        validate_rebuilt_values(state)
    except _DECODE_ERRORS as error:
        # The error may quote the archive, and the command's result must fit in a Kafka record.
        cause = str(error)[:MAX_REJECTION_MESSAGE_LENGTH]
        raise CommandRejectedError(f"the rebuilt pool is unreadable: {cause}") from error
    rebuilt_pool.restore_rating_state(state)
    rebuilt_pool.player_index = live_pool.player_index
    return rebuilt_pool


def _read_state(data: bytes) -> tuple[PoolSettings, StateTables]:
    """Return the settings and the tables in the archive `data`, or raise `ValueError`."""
    arrays = read_npz_archive(data)
    if (manifest_array := arrays.pop("manifest", None)) is None:
        raise ValueError("the archive has no member 'manifest.npy'")
    if manifest_array.nbytes > MAX_MANIFEST_BYTES:
        raise ValueError(f"the manifest has more than {MAX_MANIFEST_BYTES} bytes")
    manifest = msgspec.json.decode(manifest_array.tobytes(), type=_Manifest)
    table_keys = {f"arr_{index}": key for index, key in enumerate(manifest.table_keys)}
    if unmatched_names := arrays.keys() ^ table_keys.keys():
        raise ValueError(
            f"array {min(unmatched_names)!r} is in only one of the archive and its manifest"
        )
    state: StateTables = {}
    for array_name, (component_name, table_name) in table_keys.items():
        if table_name in (tables := state.setdefault(component_name, {})):
            raise ValueError(f"the manifest lists table {table_name!r} of {component_name!r} twice")
        tables[table_name] = arrays[array_name]
    return manifest.settings, state
