"""A replay of the target partitions reproduces the state of their source partition."""

from collections import defaultdict

from msgspec.structs import replace

from stream_rater.admin.copy_ledger.repartitioning import PartitionSplitter
from stream_rater.engine.commands import rebuild_limit
from stream_rater.engine.entries import TickEntry
from stream_rater.engine.pool import rebuild_buffer
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import Checkpoint, Recalculation
from stream_rater.ledger.records import LedgerRecord, encode_entry
from tests.support.event_factories import make_batch, make_mixed_games
from tests.support.in_memory_ledger import InMemoryLedger

GAMES = make_mixed_games(1, 300, pools=[f"pool-{index}" for index in range(6)])
TARGET_PARTITION_COUNT = 3
FIRST_RECORD = encode_entry(TickEntry(0), TARGET_PARTITION_COUNT)


def replay_records(values, recalculations, partition_count):
    """Return an applier that has applied the record `values` and the `recalculations`."""
    applier = LedgerApplier(partition_count)
    for offset, value in enumerate(values):
        applier.apply_records([LedgerRecord(offset, 0, value)])
        for recalculation in recalculations:
            if recalculation.offset == offset + 1:
                applier.recalculate_ratings(recalculation)
    return applier


def get_versions_by_pool(*appliers):
    """Return each player's `version`, which counts their rating changes, by pool name."""
    pools = (pool for applier in appliers for pool in applier.shard.pools.values())
    return {pool.name: pool.players["version"].tolist() for pool in pools}


def split_partition(has_digest_mismatch=False):
    """Split a partition, and return its applier, and the targets' appliers and checkpoints.

    After its second record, the source recalculated the ratings that its last 20 games changed.
    `has_digest_mismatch` simulates a source that was rated by another algorithm version.
    """
    entries = [make_batch(GAMES[start : start + 100]) for start in (0, 100, 200)]
    recalculation = Recalculation(offset=2, since_sequence_number=180, timestamp_microseconds=0)
    source = replay_records([encode_entry(entry, 1) for entry in entries], [recalculation], 1)
    digest = source.position.ratings_digest ^ has_digest_mismatch
    source_checkpoint = Checkpoint(
        partition_count=1,
        position=replace(source.position, ratings_digest=digest),
        recalculations=(recalculation,),
    )
    splitter = PartitionSplitter(range(TARGET_PARTITION_COUNT), FIRST_RECORD, source_checkpoint)
    records_by_partition = defaultdict(lambda: [FIRST_RECORD])
    for offset, entry in enumerate(entries):
        if offset == recalculation.offset:
            splitter.apply_recalculation(recalculation)
        for partition, record in splitter.split_published_entry(entry):
            records_by_partition[partition].append(record)
    checkpoints = [checkpoint for checkpoint, _ in splitter.build_checkpoints().values()]
    targets = [
        replay_records(
            records_by_partition[partition], checkpoint.recalculations, TARGET_PARTITION_COUNT
        )
        for partition, checkpoint in enumerate(checkpoints)
    ]
    return source, targets, checkpoints


def split_and_replay(source):
    """Split the `InMemoryLedger` `source`, and return the replayed targets' pools by name."""
    partitions = range(TARGET_PARTITION_COUNT)
    splitter = PartitionSplitter(partitions, FIRST_RECORD, Checkpoint(partition_count=1))
    records = [record for item in source.entries for record in splitter.split_published_entry(item)]
    target_pools = {}
    for partition in partitions:
        values = [value for target, value in records if target == partition]
        target_pools |= replay_records(values, [], TARGET_PARTITION_COUNT).shard.pools
    assert target_pools.keys() == source.shard.pools.keys()
    return target_pools


def test_split_with_recalculation_preserves_player_versions():
    source, targets, checkpoints = split_partition()
    assert sum(bool(target.shard.pools) for target in targets) > 1
    assert get_versions_by_pool(*targets) == get_versions_by_pool(source)
    assert [target.position for target in targets] == [
        checkpoint.position for checkpoint in checkpoints
    ]


def test_split_preserves_command_rejections_that_depend_on_other_pools(monkeypatch):
    monkeypatch.setattr(rebuild_limit, "SHARED_PART_BYTES", 500_000)
    source, new_pool = InMemoryLedger("max_pools = 6"), "pool-6"
    source.apply_games(*GAMES)
    assert source.submit_command("set", pool=new_pool, player="ana", rating=1).status == "refused"
    for pool in source.shard.pools:
        source.apply_command("rebuild-begin", pool=pool, command_id="r")
        source.submit_command("rebuild-part", pool=pool, rebuild="r", number=0, data=bytes(500_000))
    assert sum(len(pool.rebuild_buffer.parts) for pool in source.shard.pools.values()) == 1

    target_pools = split_and_replay(source)
    for name, pool in source.shard.pools.items():
        assert target_pools[name].rebuild_buffer.parts == pool.rebuild_buffer.parts
        assert vars(target_pools[name].command_results) == vars(pool.command_results)


def test_split_preserves_cancellation_of_rebuilds_beyond_shared_buffer_limit(monkeypatch):
    source = InMemoryLedger()
    source.apply_games(*GAMES[:100])
    for pool in source.shard.pools:
        source.apply_command("rebuild-begin", pool=pool, command_id="r")
    source.apply_games(*GAMES[100:-1])
    total_bytes = sum(pool.rebuild_buffer.buffered_bytes for pool in source.shard.pools.values())
    monkeypatch.setattr(rebuild_buffer, "MAX_BUFFERED_BYTES", total_bytes)
    source.apply_games(GAMES[-1])
    assert source.submit_command("rebuild-abandon", pool="pool-0", rebuild="r").status == "refused"

    for name, target_pool in split_and_replay(source).items():
        pool = source.shard.pools[name]
        assert target_pool.rebuild_buffer is pool.rebuild_buffer is None
        assert vars(target_pool.command_results) == vars(pool.command_results)
        open_game_count = pool.calibration_windows.open_game_count
        assert target_pool.calibration_windows.open_game_count == open_game_count > 0


def test_split_of_other_algorithm_version_yields_checkpoints_that_differ_from_replay():
    _, targets, checkpoints = split_partition(has_digest_mismatch=True)
    for target, checkpoint in zip(targets, checkpoints, strict=True):
        assert target.position != checkpoint.position
