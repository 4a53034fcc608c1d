"""Checkpoints of format 1, which were committed in one transaction with the output."""

import asyncio
import json
import zlib

import pytest
from aiokafka import TopicPartition
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from confluent_kafka import Producer

from stream_rater.events.topics import Topic
from stream_rater.kafka.errors import raise_for_error_code
from stream_rater.kafka.producer.producer import open_producer
from tests.support.polling import TIMEOUT_SECONDS, wait_until

# A starting worker waits for an open transaction in checkpoint partition 0, before any fence.
LEDGER_PARTITION = 1


def encode_format_1(checkpoint):
    """Return the record value in format 1 of `checkpoint`, a dict in the current format."""
    fields = {name: checkpoint[name] for name in checkpoint if name not in ("output", "checksum")}
    unclosed_json = json.dumps(fields | {"format": 1}).encode().removesuffix(b"}")
    return b'%b,"checksum":%d}' % (unclosed_json, zlib.crc32(unclosed_json))


def test_format_1_checkpoint_with_open_transaction_continues_from_committed_one(scenario):
    worker = scenario.start_worker()
    scenario.send_new_games()
    scenario.wait_until_idle()
    worker.kill()
    scenario.stop_subscriber()  # It would receive the aborted change.
    checkpoint = scenario.admin.read_checkpoints()[LEDGER_PARTITION]
    options = {
        "transactional.id": scenario.cluster.get_transactional_id(LEDGER_PARTITION),
        "transaction.timeout.ms": 900_000,  # Only InitProducerId ends the transaction in time.
    }
    producer = Producer(scenario.client_config | options)
    checkpoint_topic = scenario.prefix + Topic.CHECKPOINTS
    producer.init_transactions(TIMEOUT_SECONDS)
    producer.begin_transaction()
    producer.produce(checkpoint_topic, encode_format_1(checkpoint), b"mark", LEDGER_PARTITION)
    producer.commit_transaction(TIMEOUT_SECONDS)
    producer.begin_transaction()
    checkpoint["tally"]["offset"] += 1  # "tally" is the stored name of `Checkpoint.position`.
    producer.produce(checkpoint_topic, encode_format_1(checkpoint), b"mark", LEDGER_PARTITION)
    producer.produce(scenario.prefix + Topic.CHANGES, b"{}")
    assert producer.flush(TIMEOUT_SECONDS) == 0
    assert scenario.admin.has_open_transaction(Topic.CHANGES)
    scenario.start_worker()
    scenario.send_new_games()
    scenario.run_audit(aborted_count=1)
    assert scenario.admin.read_checkpoints()[LEDGER_PARTITION]["format"] == 3


async def write_hanging_record(cluster, topic=Topic.CHANGES, ledger_partition=LEDGER_PARTITION):
    """Write a transactional record to a partition that the coordinator does not know of."""
    transactional_id = cluster.get_transactional_id(ledger_partition)
    partition = TopicPartition(cluster.add_prefix(topic), 0)
    async with open_producer(cluster, transactional_id) as producer:
        batch = DefaultRecordBatchBuilder(
            magic=2,
            compression_type=0,
            is_transactional=True,
            producer_id=producer.producer_id,
            producer_epoch=producer.epoch,
            base_sequence=0,
            batch_size=1000,
        )
        batch.append(0, None, b"key", b"{}", [])
        batches_by_topic = [(partition.topic, [(partition.partition, bytes(batch.build()))])]
        request = ProduceRequest(transactional_id, -1, 10_000, batches_by_topic)

        async def send_request():
            (leader_id,) = producer.broker_router.group_by_leader([partition])
            response = await producer.broker_router.client.send(leader_id, request)
            ((topic, ((_, error_code, *_),)),) = response.topics
            raise_for_error_code(error_code, topic)

        await producer.broker_router.retry_request(send_request)


def test_hanging_transaction_of_previous_release_is_reported_and_stays_open(scenario):
    asyncio.run(write_hanging_record(scenario.cluster))
    worker = scenario.start_worker(wait=False)
    message = "rating-changed[0]; run the previous release once to resolve it"
    wait_until(lambda: worker.log.count(message) > 1, "two attempts to recover")
    assert f"ledger partition {LEDGER_PARTITION} is rejected" in worker.log
    assert worker.get("/readyz")[0] == 503
    assert scenario.admin.has_open_transaction(Topic.CHANGES)
    assert not list(scenario.admin.read_records(Topic.CHANGES))
    assert scenario.admin.get_end_offsets(Topic.CHECKPOINTS)[LEDGER_PARTITION] == 0


@pytest.mark.slow
def test_hanging_checkpoint_of_previous_release_stops_only_its_partition(scenario):
    # A worker reads the checkpoint of partition 0 before it joins its group.
    asyncio.run(write_hanging_record(scenario.cluster, Topic.CHECKPOINTS, ledger_partition=0))
    worker = scenario.start_worker(wait=False)
    wait_until(lambda: "ledger partition 0 is rejected" in worker.log, "the rejection")
    wait_until(lambda: "partition 1 recovered" in worker.log, "the other partition's recovery")
    assert "hangs in" in worker.log
