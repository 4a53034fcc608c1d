"""Internal topics that are compacted, corrupted, truncated or recreated."""

import pytest
from confluent_kafka import Producer

from stream_rater.events.topics import INTERNAL_TOPICS, Topic
from tests.faults.proxy import RECOVERY_REQUESTS
from tests.faults.scenario import PARTITION_COUNT
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.rating_changes import assert_consecutive_changes

SKIPPED_SNAPSHOT_MESSAGE = "skipping unreadable snapshot"


def rate_games_and_stop(scenario):
    """Rate games and stop the worker, which leaves a snapshot at the end of each partition."""
    worker = scenario.start_worker()
    for _ in range(2):
        scenario.send_new_games()
        scenario.wait_until_idle()
    assert worker.stop() == 0
    assert all(checkpoint["snapshots"] for checkpoint in scenario.admin.read_checkpoints())


def corrupt_segment(broker, scenario, topic, find_position):
    """Overwrite 12 bytes at `find_position(content)` in the log segment of partition 0."""
    partition_directory = broker.data_directory / "data" / f"{scenario.prefix}{topic}-0"
    (segment_path,) = partition_directory.glob("*.log")
    with segment_path.open("r+b") as file:
        file.seek(find_position(segment_path.read_bytes()))
        file.write(b"\xff" * 12)


def find_snappy_block(content):
    """Return a position just after the framing header of the first Snappy-compressed batch."""
    # The marker starts at byte 1 of a 16-byte header, which a 4-byte block length follows.
    return content.index(b"SNAPPY") + 19


def assert_each_game_rated_once(scenario):
    """Check the output without replaying the ledger, which is incomplete or corrupt."""
    change_count = assert_consecutive_changes(scenario.read_output().changes)
    assert change_count == 2 * len(scenario.sent_games)


@pytest.mark.slow
def test_recovery_after_aggressive_compaction_restores_same_state(scenario, proxy):
    config = {"segment.ms": 100, "delete.retention.ms": 100, "min.cleanable.dirty.ratio": 0.01}
    scenario.admin.alter_topic_config(Topic.CHECKPOINTS, config)
    scenario.admin.alter_topic_config(Topic.SNAPSHOTS, config)
    worker = scenario.start_worker("use_frequent_snapshots")
    with scenario.generate_traffic():
        wait_until(
            lambda: min(scenario.admin.get_end_offsets(Topic.CHECKPOINTS)) > 20,
            "about 20 checkpoints in each partition",
        )
        worker.kill()
    # This worker's marker starts a new segment, so the last checkpoint is compacted too.
    worker = scenario.start_worker(brokers=proxy.address, wait=False)
    api_key, content = RECOVERY_REQUESTS["probe fence"]
    proxy.intercept_request(api_key, lambda _: worker.kill(), content).wait_until_handled()

    def is_compacted():
        return sum(1 for _ in scenario.admin.read_records(Topic.CHECKPOINTS)) < 10

    wait_until(is_compacted, "the log cleaner")
    new_worker = scenario.start_worker()
    scenario.send_new_games()
    scenario.run_audit()
    assert SKIPPED_SNAPSHOT_MESSAGE not in new_worker.log


def delete_snapshots(broker, scenario):
    scenario.admin.delete_records(Topic.SNAPSHOTS, scenario.admin.get_end_offsets(Topic.SNAPSHOTS))


def delete_first_snapshot_chunk(broker, scenario):
    scenario.admin.delete_records(Topic.SNAPSHOTS, [1] * PARTITION_COUNT)


def recreate_snapshot_topic(broker, scenario):
    scenario.admin.recreate_topic(Topic.SNAPSHOTS)


def corrupt_snapshot_content(broker, scenario):
    corrupt_segment(broker, scenario, Topic.SNAPSHOTS, lambda content: len(content) // 2)


def corrupt_snapshot_compression(broker, scenario):
    corrupt_segment(broker, scenario, Topic.SNAPSHOTS, find_snappy_block)


@pytest.mark.parametrize(
    "inject_fault",
    [
        corrupt_snapshot_compression,
        pytest.param(delete_snapshots, marks=pytest.mark.slow),
        pytest.param(delete_first_snapshot_chunk, marks=pytest.mark.slow),
        pytest.param(recreate_snapshot_topic, marks=pytest.mark.slow),
        pytest.param(corrupt_snapshot_content, marks=pytest.mark.slow),
    ],
)
def test_recovery_with_unreadable_snapshot_replays_ledger(broker, scenario, inject_fault):
    rate_games_and_stop(scenario)
    inject_fault(broker, scenario)
    new_worker = scenario.start_worker()
    scenario.send_new_games()
    scenario.run_audit()
    assert SKIPPED_SNAPSHOT_MESSAGE in new_worker.log


@pytest.mark.slow
def test_recovery_with_ledger_trimmed_to_snapshot_succeeds(scenario):
    rate_games_and_stop(scenario)
    # "tally" is the stored name of `Checkpoint.position`.
    offsets = [checkpoint["tally"]["offset"] for checkpoint in scenario.admin.read_checkpoints()]
    scenario.admin.delete_records(Topic.LEDGER, offsets)
    scenario.start_worker()
    scenario.send_new_games()
    scenario.wait_until_idle()
    assert_each_game_rated_once(scenario)


def append_to_ledger(scenario, partition, values):
    producer = Producer(scenario.client_config)
    for value in values:
        producer.produce(scenario.prefix + Topic.LEDGER, value, partition=partition)
    assert producer.flush(TIMEOUT_SECONDS) == 0


def rewrite_ledger(scenario, transform_values):
    """Recreate the ledger, and write `transform_values(old_values)` to each partition."""
    records = list(scenario.admin.read_records(Topic.LEDGER))
    scenario.admin.recreate_topic(Topic.LEDGER)
    for partition in range(PARTITION_COUNT):
        values = [record.value() for record in records if record.partition() == partition]
        append_to_ledger(scenario, partition, transform_values(values))


# Each of the following faults returns the message that the worker is expected to log.


def trim_ledger_without_snapshot(broker, scenario):
    delete_snapshots(broker, scenario)
    scenario.admin.delete_records(Topic.LEDGER, [3] * PARTITION_COUNT)
    return "no readable snapshot covers the deleted records"


def truncate_ledger(broker, scenario):
    # Remove two records, so that the ledger is too short even after a worker appends its settings.
    rewrite_ledger(scenario, lambda values: values[:-2])
    return "but was published up to"


def replace_last_record(broker, scenario):
    rewrite_ledger(scenario, lambda values: values[:-1] + values[:2])
    return "checksum mismatch at ledger offset"


def swap_first_records(broker, scenario):
    delete_snapshots(broker, scenario)
    rewrite_ledger(scenario, lambda values: [values[1], values[0], *values[2:]])
    return "ledger digest mismatch"


def corrupt_ledger_record(broker, scenario):
    delete_snapshots(broker, scenario)
    corrupt_segment(broker, scenario, Topic.LEDGER, find_snappy_block)
    return "is corrupt"


def append_foreign_record(broker, scenario):
    for partition in range(PARTITION_COUNT):
        append_to_ledger(scenario, partition, [b'{"game_id": "g1"}'])
    return "was not written by stream-rater"


def recreate_ledger_topic(broker, scenario):
    scenario.admin.recreate_topic(Topic.LEDGER)
    return "the ledger ends at offset 0"


def recreate_checkpoint_topic(broker, scenario):
    scenario.admin.recreate_topic(Topic.CHECKPOINTS)
    return "no checkpoint found in rating-marks"


def add_partitions(broker, scenario):
    for topic in INTERNAL_TOPICS:
        scenario.admin.add_partition(topic)
    return "was created with 2 partitions but has 3"


@pytest.mark.parametrize(
    "inject_fault",
    [
        replace_last_record,
        pytest.param(trim_ledger_without_snapshot, marks=pytest.mark.slow),
        pytest.param(truncate_ledger, marks=pytest.mark.slow),
        pytest.param(swap_first_records, marks=pytest.mark.slow),
        pytest.param(corrupt_ledger_record, marks=pytest.mark.slow),
        pytest.param(append_foreign_record, marks=pytest.mark.slow),
        pytest.param(recreate_ledger_topic, marks=pytest.mark.slow),
        pytest.param(recreate_checkpoint_topic, marks=pytest.mark.slow),
        pytest.param(add_partitions, marks=pytest.mark.slow),
    ],
)
def test_ledger_inconsistent_with_checkpoint_is_rejected(broker, scenario, inject_fault):
    rate_games_and_stop(scenario)
    expected_message = inject_fault(broker, scenario)
    worker = scenario.start_worker(wait=False)
    # The history sink may log `expected_message` before the partition processor does.
    wait_until(
        lambda: (
            (expected_message in worker.log and "copy-ledger" in worker.log)
            or worker.process.poll() is not None
        ),
        f"the log message {expected_message!r}",
    )
    assert expected_message in worker.log
    assert "copy-ledger" in worker.log
    assert "Traceback" not in worker.log
    if worker.process.poll() is None:
        assert worker.get("/readyz")[0] != 200
        worker.stop()
    assert_each_game_rated_once(scenario)


@pytest.mark.slow
def test_ledger_recreated_while_worker_runs_is_rejected(scenario):
    worker = scenario.start_worker()
    with scenario.generate_traffic():
        wait_until(
            lambda: min(scenario.admin.get_end_offsets(Topic.LEDGER)) > 100,
            "over 100 records in each ledger partition",
        )
        scenario.admin.recreate_topic(Topic.LEDGER)
        messages = [f"partition {partition} is rejected" for partition in range(PARTITION_COUNT)]
        wait_until(
            lambda: all(message in worker.log for message in messages),
            "each partition to be rejected",
        )
    assert worker.get("/readyz")[0] == 503
    assert assert_consecutive_changes(scenario.read_output().changes)
