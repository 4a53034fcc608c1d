"""The real state machine, driven by a list of ledger entries instead of Kafka."""

import itertools

import msgspec
import numpy as np

from stream_rater.admin.rebuild.replay import RebuildPlanner, RebuildReplay
from stream_rater.batches.game_batch import GameBatch
from stream_rater.columnar.string_array import StringArray
from stream_rater.engine.commands.rebuilt_pool import serialize_pool
from stream_rater.engine.config.settings import STANDARD_MODELS
from stream_rater.engine.config.toml_file import parse_configuration
from stream_rater.engine.entries import CommandEntry, ConfigEntry, ControlEntry
from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import ShardLoader, serialize_shard
from stream_rater.events.commands import decode_command
from tests.support.event_factories import START_MS, make_batch, make_command

DEFAULT_POOL = "default"
NOW_MICROSECONDS = (START_MS + 10**10) * 1000
"""The default timestamp of commands and configurations: about 116 days after `START_MS`."""
ELO_CONFIG = "defaults.model = 'elo'\ndefaults.shadows = ['glicko', 'adaptive']"
MODEL_NAMES = list(STANDARD_MODELS)


def dump_state(shard):
    """Return the snapshot of `shard` as bytes that can be compared."""
    header, buffers = serialize_shard(shard)
    return header, [buffer.tobytes() for buffer in buffers]


def copy_via_snapshot(shard):
    """Return a new shard restored from a snapshot of `shard`, as after a restart."""
    header, buffers = serialize_shard(shard)
    loader = ShardLoader(header, sum(map(len, buffers)))
    for target, buffer in zip(loader.table_buffers, buffers, strict=True):
        target[:] = buffer
    return loader.build_shard()


class InMemoryLedger:
    """A list of ledger entries, the shard that applies them, and the changes that it published.

    Every append asserts that each player's changes are consecutive. `configuration` is the text of
    a pools file. With `restart_after_entry`, the shard is restored from a snapshot after
    each entry.
    """

    def __init__(self, configuration="", restart_after_entry=False):
        self.shard, self.entries = Shard(), []
        self.published_changes, self.latest_changes = [], {}
        self.now_microseconds = NOW_MICROSECONDS
        self._command_numbers, self._revisions = itertools.count(), itertools.count(1)
        self._restart_after_entry = restart_after_entry
        self.apply_configuration(configuration)

    @property
    def pool(self):
        return self.shard.pools[DEFAULT_POOL]

    def get_player(self, name):
        """Return the row of player `name` in the pool's player table."""
        return self.pool.players[self.pool.player_index.strings.to_strings().index(name)]

    def get_ratings(self, model=None):
        """Return `(rating, deviation)` by rated player: under `model`, or else as published."""
        pool = self.pool
        rows = pool.players["known"].nonzero()[0]  # The stored name of the "has a rating" flag.
        published = pool.players["rating"][rows], pool.players["deviation"][rows]
        ratings, deviations = pool.models[model].get_published_ratings(rows) if model else published
        pairs = zip(ratings.tolist(), deviations.tolist(), strict=True)
        return dict(zip(pool.player_index.strings.take(rows).to_strings(), pairs, strict=True))

    def get_rating(self, name, model=None):
        return self.get_ratings(model)[name][0]

    def apply_configuration(self, text):
        """Append the pools file `text` as the next revision, and return the shard's result."""
        configuration = parse_configuration(f"revision = {next(self._revisions)}\n{text}")
        entry = ConfigEntry(configuration, self.now_microseconds, keeps_fingerprints=True)
        return self.append_entry(entry)

    def apply_games(self, *games):
        """Append `games` as one batch, and return the shard's result."""
        return self.append_entry(make_batch(games))

    def submit_command(self, command_type, **fields):
        """Append a command, and return its command result, whether applied or rejected."""
        fields = {"command_id": f"c{next(self._command_numbers)}"} | fields
        command = decode_command(msgspec.json.encode(make_command(command_type, **fields)))
        apply_result = self.append_entry(CommandEntry(command, self.now_microseconds))
        (result,) = apply_result.command_results
        if not result.repeated:
            assert result.changes == sum(
                changes.change_count for changes in apply_result.change_batches
            )
        return result

    def apply_command(self, command_type, **fields):
        """Append a command, assert that it is applied, and return its command result."""
        result = self.submit_command(command_type, **fields)
        assert result.status == "applied", result.message
        return result

    def append_entry(self, entry):
        """Append and apply `entry`, and return the shard's result."""
        if not isinstance(entry, GameBatch):  # A round trip through the ledger's encoding.
            entry = msgspec.msgpack.decode(msgspec.msgpack.encode(entry), type=ControlEntry)
        self.entries.append(entry)
        apply_result = self.shard.apply_entry(entry)
        for change in (
            event for changes in apply_result.change_batches for event in changes.to_events()
        ):
            previous = self.latest_changes.get((change.pool, change.player))
            assert change.version == (previous.version + 1 if previous else 1)
            assert not previous or change.before == previous.after
            self.latest_changes[change.pool, change.player] = change
            self.published_changes.append(change)
        if self._restart_after_entry:
            self.shard = copy_via_snapshot(self.shard)
        return apply_result

    def begin_rebuild(self, settings=None):
        """Apply `rebuild-begin`, and return the rebuild's id and the serialized rebuilt pool."""
        planner = RebuildPlanner(DEFAULT_POOL)
        for entry in self.entries:
            planner.apply_entry(entry)
        rebuild_id = self.apply_command("rebuild-begin").command_id
        replay = RebuildReplay(planner.create_plan(settings))
        for entry in self.entries:
            replay.apply_entry(entry)
        return rebuild_id, serialize_pool(replay.rebuilt_pool)

    def rebuild_pool(self, settings=None, between_parts=lambda: None):
        """Rebuild the pool in two parts, and return the result of `rebuild-switch`.

        `between_parts` is called after the first part, to simulate concurrent input.
        """
        rebuild_id, data = self.begin_rebuild(settings)
        midpoint = len(data) // 2
        self.apply_command("rebuild-part", rebuild=rebuild_id, number=0, data=data[:midpoint])
        between_parts()
        self.apply_command("rebuild-part", rebuild=rebuild_id, number=1, data=data[midpoint:])
        return self.apply_command(
            "rebuild-switch", rebuild=rebuild_id, parts=2, other_settings=bool(settings)
        )


class SingleModelPool(InMemoryLedger):
    """One pool with the live model `model` and no shadows, whose updates are read unrounded.

    `settings` is TOML text for the `[defaults]` table.
    """

    def __init__(self, model, settings=""):
        super().__init__(f"[defaults]\nmodel = '{model}'\nshadows = []\n{settings}")
        self.now_microseconds = START_MS * 1000

    @property
    def model(self):
        return self.pool.models[self.pool.live_model_name]

    def get_rows(self, *names):
        """Return the row index of each player in `names`."""
        return self.pool.player_index.find_rows(StringArray.from_strings(names))

    def import_players(self, deviation=60, game_count=500, **ratings):
        """Import players with `ratings`, given as `name=rating`, and return `self`."""
        common = {"deviation": deviation, "games": game_count}
        players = [{"player": name, "rating": rating} | common for name, rating in ratings.items()]
        self.apply_command("import", players=players)
        return self

    def rate_games(self, games):
        """Rate `games` (events or a batch); return a record array of one update per participant.

        The array has the extra columns `player` and `rating_delta`. The games bypass `entries` and
        `published_changes`.
        """
        # A `GameBatch` is a named tuple.
        games = games if isinstance(games, tuple) else make_batch(games)
        updates = self.shard.apply_entry(games).batch_context.rating_updates
        self.latest_changes.clear()
        columns = {name: updates[name] for name in updates.dtype.names}
        columns["player"] = games.player_ids.to_strings()
        columns["rating_delta"] = updates["after"] - updates["before"]
        return np.rec.fromarrays(list(columns.values()), names=list(columns))

    def rate_game(self, event):
        """Rate one game, and return its updates by player."""
        return {update.player: update for update in self.rate_games([event])}
