"""`resend` on a real broker, with a fault at each of its requests, and no worker."""

import asyncio
import contextlib
import itertools
import json
import time
from collections import Counter

import pytest
from aiokafka import errors
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import (
    AddPartitionsToTxnRequest,
    EndTxnRequest,
    InitProducerIdRequest,
)
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition

from stream_rater.admin import resend
from stream_rater.admin.resend import DeadLetter, DeadLetterFilter, ResendStatus
from stream_rater.errors import UserError
from stream_rater.events.dead_letter import Refusal, create_dead_letter
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.rejection import Reason
from stream_rater.events.topics import Topic
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.producer.fencing import PROBE_KEY
from stream_rater.kafka.topics import describe_existing_topics, ensure_topics
from tests.support.cli_runner import run_cli
from tests.support.kafka_client import KafkaAdmin
from tests.support.polling import TIMEOUT_SECONDS

PARTITION_COUNT = 2
SELECTION = DeadLetterFilter(list(Reason))
MIN_WRITE_REQUEST_COUNTS = {
    InitProducerIdRequest: 1,
    AddPartitionsToTxnRequest: 1,
    EndTxnRequest: 2,
    ProduceRequest: 8,
}
# With `MAX_DEAD_LETTERS_PER_BATCH` = 4, a run makes two batches. In the first, each partition gets
# two records, which are too large to share a Produce request.
DEAD_LETTER_COUNT, VALUE_BYTES = 6, 40_000
PENDING, ALREADY_RESENT = ResendStatus.PENDING, ResendStatus.ALREADY_RESENT


class SimulatedKillError(Exception):
    """Ends a run, which writes nothing while an exception propagates."""


class Scenario:
    """The topics of `resend`, with a request hook and an independent client."""

    def __init__(self, cluster):
        self.cluster, self.sent_values, self.request_hook = cluster, [], None
        self._client_config = {"bootstrap.servers": cluster.bootstrap_servers, "log_level": 0}
        self.admin = KafkaAdmin(self._client_config, cluster.topic_prefix, PARTITION_COUNT)
        self._producer = Producer(self._client_config)

    def send_record(self, topic, record, partition=0, producer=None):
        producer = self._producer if producer is None else producer
        key, value, headers = record
        name = self.cluster.add_prefix(topic)
        producer.produce(name, value, key, partition, headers=list(headers))
        assert producer.flush(TIMEOUT_SECONDS) == 0

    def add_dead_letters(self, count=DEAD_LETTER_COUNT, partitions=range(PARTITION_COUNT)):
        """Write and return `count` dead letters, whose source partitions alternate."""
        dead_letters = []
        for partition in itertools.islice(itertools.cycle(partitions), count):
            offset = len(self.sent_values)
            self.sent_values.append(offset)
            original = RawRecord(None, (b"%d" % offset).ljust(VALUE_BYTES))
            source = self.cluster.add_prefix(Topic.GAMES), partition, offset
            rejection = Refusal(*source, Reason.INVALID, "a test")
            self.send_record(Topic.DEAD_LETTERS, create_dead_letter(original, rejection, 1 << 20))
            dead_letters.append(DeadLetter(original, rejection, Topic.GAMES))
        return dead_letters

    def create_transactional_producer(self):
        transactional_id = self.cluster.get_transactional_id("resend")
        producer = Producer(self._client_config | {"transactional.id": transactional_id})
        producer.init_transactions(TIMEOUT_SECONDS)
        return producer

    def read_input_values(self):
        """Return the sorted values of the input, which must be equal at both isolation levels."""
        values = self._read_input_values("read_uncommitted")
        assert self._read_input_values("read_committed") == values
        return values

    def _read_input_values(self, isolation_level):
        options = {"group.id": "test", "enable.partition.eof": True, "fetch.wait.max.ms": 10}
        options |= {"isolation.level": isolation_level, "enable.auto.commit": False}
        name, values = self.cluster.add_prefix(Topic.GAMES), []
        with contextlib.closing(Consumer(self._client_config | options)) as consumer:
            partitions = set(consumer.list_topics(name, TIMEOUT_SECONDS).topics[name].partitions)
            consumer.assign([TopicPartition(name, n, OFFSET_BEGINNING) for n in partitions])
            while partitions:
                record = consumer.poll(TIMEOUT_SECONDS)
                if not record.error():
                    values.append(int(record.value()))
                elif record.error().code() == KafkaError._PARTITION_EOF:
                    partitions.discard(record.partition())
        return sorted(values)

    async def resend(self):
        return await resend.resend_dead_letters(self.cluster, SELECTION)

    def count_statuses(self):
        async def count():
            items = resend.read_dead_letters(self.cluster, SELECTION)
            return Counter([status async for _, status in items])

        return asyncio.run(count())

    def inject_fault(self, fault, request_index, request_type=ProduceRequest):
        """Await `fault(send_request)` in place of one request, counted among `request_type`.

        Produce request 0 is the fence's probe, 1 the intent, 2 and 3 the input, and 4 the keys.
        """
        request_indices = itertools.count()

        async def request_hook(request, send_request):
            if isinstance(request, request_type) and next(request_indices) == request_index:
                self.request_hook = None
                return await fault(send_request)
            return await send_request()

        self.request_hook = request_hook

    def kill_run_after_request(self, request_index):
        self.inject_fault(kill_after_request, request_index)
        with pytest.raises(SimulatedKillError):
            asyncio.run(self.resend())


async def kill_after_request(send_request):
    await send_request()
    raise SimulatedKillError


@pytest.fixture
def scenario(broker, topic_prefix, monkeypatch):
    cluster = ClusterConfig(broker.address, topic_prefix, PARTITION_COUNT)
    asyncio.run(
        ensure_topics(cluster, [Topic.GAMES, Topic.COMMANDS, Topic.DEAD_LETTERS, Topic.RESENT_KEYS])
    )
    scenario, send = Scenario(cluster), AIOKafkaClient.send

    async def send_through_hook(client, node_id, request, **options):
        def send_request():
            return send(client, node_id, request, **options)

        hook = scenario.request_hook
        return await (hook(request, send_request) if hook else send_request())

    monkeypatch.setattr(AIOKafkaClient, "send", send_through_hook)
    monkeypatch.setattr(resend, "MAX_DEAD_LETTERS_PER_BATCH", 4)
    monkeypatch.setattr("stream_rater.kafka.topics.MAX_RECORD_BATCH_BYTES", 3 * VALUE_BYTES // 2)
    return scenario


def iterate_fault_steps(scenario, fault):
    """Yield once for each write request of a run, with `fault` at it and with new dead letters.

    Each type is counted separately, because a run repeats EndTxn until the broker has written the
    markers. In a common count, the index of a Produce request would vary between runs.
    """
    for request_type, min_request_count in MIN_WRITE_REQUEST_COUNTS.items():
        for request_index in itertools.count():
            scenario.add_dead_letters()
            scenario.inject_fault(fault, request_index, request_type)
            yield
            if scenario.request_hook:  # The run had fewer requests.
                assert request_index >= min_request_count
                break


def test_run_killed_after_each_request_is_completed_by_next_run(scenario):
    partial_counts = set()
    for _ in iterate_fault_steps(scenario, kill_after_request):
        with contextlib.suppress(SimulatedKillError):
            asyncio.run(scenario.resend())
        request_hook, scenario.request_hook = scenario.request_hook, None
        written_count = len(scenario.read_input_values())
        missing_count = len(scenario.sent_values) - written_count
        partial_counts.add(missing_count)
        expected_counts = Counter({ALREADY_RESENT: written_count, PENDING: missing_count})
        log_offsets = scenario.admin.get_end_offsets(Topic.RESENT_KEYS)
        assert scenario.count_statuses() == expected_counts
        if missing_count < DEAD_LETTER_COUNT:  # Otherwise a marker may still be in flight.
            assert scenario.admin.get_end_offsets(Topic.RESENT_KEYS) == log_offsets
        assert asyncio.run(scenario.resend()) == expected_counts
        assert scenario.read_input_values() == scenario.sent_values
        scenario.request_hook = request_hook
    assert partial_counts == {0, 2, 4, 6}


def test_run_with_each_response_lost_resends_once(scenario):
    async def drop_response(send_request):
        await send_request()
        raise errors.KafkaConnectionError("closed")

    for _ in iterate_fault_steps(scenario, drop_response):
        assert asyncio.run(scenario.resend())[PENDING] == DEAD_LETTER_COUNT
    assert scenario.read_input_values() == scenario.sent_values


def test_run_overtaken_before_each_request_writes_no_duplicate(scenario):
    error_messages = set()

    async def delay_until_other_run_ends(send_request):
        await scenario.resend()
        return await send_request()

    for _ in iterate_fault_steps(scenario, delay_until_other_run_ends):
        try:
            asyncio.run(scenario.resend())
        except UserError as error:
            error_messages.add(str(error).partition(",")[0])
    assert error_messages == {"this `resend` was fenced"}
    assert scenario.read_input_values() == scenario.sent_values


def test_runs_killed_in_succession_resend_once(scenario):
    scenario.add_dead_letters()
    scenario.kill_run_after_request(2)
    # These first close the open intent, which takes Produce request 1.
    scenario.kill_run_after_request(3)
    scenario.kill_run_after_request(1)
    assert asyncio.run(scenario.resend()) == {ALREADY_RESENT: 4, PENDING: 2}
    assert scenario.read_input_values() == scenario.sent_values


def test_run_with_new_producer_id_skips_only_records_of_killed_run(scenario, monkeypatch):
    scenario.add_dead_letters()
    scenario.kill_run_after_request(2)
    scenario.send_record(Topic.GAMES, RawRecord(None, b"-1"))
    # Another transactional id has another producer id, as does one that has expired.
    monkeypatch.setattr(ClusterConfig, "get_transactional_id", lambda c, _: c.add_prefix("new"))
    assert asyncio.run(scenario.resend()) == {ALREADY_RESENT: 2, PENDING: 4}
    assert scenario.read_input_values() == [-1, *scenario.sent_values]


def test_run_suspended_beyond_lease_writes_nothing(scenario, monkeypatch):
    async def suspend_before_request(send_request):
        get_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_time() + resend.LEASE_SECONDS)
        return await send_request()

    scenario.add_dead_letters()
    scenario.inject_fault(suspend_before_request, 2)
    with pytest.raises(UserError, match="has written nothing for 3600 s"):
        asyncio.run(scenario.resend())
    assert scenario.read_input_values() == []


def test_run_fences_partition_added_after_its_start(scenario):
    """The second run lists two partitions. The first then starts, and writes to a third."""

    async def run_both():
        first_run_paused, second_run_ended, first_runs = asyncio.Event(), asyncio.Event(), []

        async def pause_first_run(send_request):
            first_run_paused.set()
            await second_run_ended.wait()
            return await send_request()

        async def start_first_run(send_request):
            scenario.inject_fault(pause_first_run, 2)
            scenario.admin.add_partition(Topic.GAMES)
            while await count_input_partitions() == PARTITION_COUNT:
                await asyncio.sleep(0.05)
            first_runs.append(asyncio.create_task(scenario.resend()))
            await first_run_paused.wait()
            return await send_request()

        scenario.inject_fault(start_first_run, 0, InitProducerIdRequest)
        assert await scenario.resend() == {PENDING: 1}
        second_run_ended.set()
        with pytest.raises(UserError, match="this `resend` was fenced"):
            await first_runs[0]

    async def count_input_partitions():
        return (await describe_existing_topics(scenario.cluster))[Topic.GAMES].partition_count

    scenario.add_dead_letters(1, partitions=[PARTITION_COUNT])
    asyncio.run(run_both())
    assert scenario.read_input_values() == scenario.sent_values


def test_records_of_killed_run_in_expired_input_are_unconfirmed(scenario):
    scenario.add_dead_letters()
    scenario.kill_run_after_request(2)
    # Partition 0 got dead letter 0 but not 2, and partition 1 got 1 but not 3.
    scenario.admin.delete_records(Topic.GAMES, scenario.admin.get_end_offsets(Topic.GAMES)[:1])
    expected_counts = {ResendStatus.UNCONFIRMED: 2, ALREADY_RESENT: 1, PENDING: 3}
    assert scenario.count_statuses() == expected_counts
    assert asyncio.run(scenario.resend()) == expected_counts
    assert scenario.read_input_values() == [1, 3, 4, 5]

    cluster = scenario.cluster
    arguments = "resend", "--brokers", cluster.bootstrap_servers
    arguments += "--topic-prefix", cluster.topic_prefix
    table_rows = [line.split() for line in run_cli(*arguments).stdout.splitlines()]
    assert (table_rows[0][-1], table_rows[2]) == ("unconfirmed", ["invalid", "0", "4", "0", "2"])
    shown = map(json.loads, run_cli(*arguments, "--show").stdout.splitlines())
    assert [(item["offset"], item["status"]) for item in shown] == [
        (0, "unconfirmed"),
        (2, "unconfirmed"),
    ]


def test_only_committed_keys_of_transactional_release_are_skipped(scenario):
    committed, aborted, left_open = (
        RawRecord(None, dead_letter.idempotency_key) for dead_letter in scenario.add_dead_letters(3)
    )
    producer = scenario.create_transactional_producer()
    for record, end_transaction in [
        (committed, producer.commit_transaction),
        (aborted, producer.abort_transaction),
        (left_open, lambda: None),
    ]:
        producer.begin_transaction()
        scenario.send_record(Topic.RESENT_KEYS, record, producer=producer)
        end_transaction()
    scenario.send_record(Topic.RESENT_KEYS, RawRecord(PROBE_KEY, b""))
    assert asyncio.run(scenario.resend()) == {ALREADY_RESENT: 1, PENDING: 2}
    assert scenario.read_input_values() == [1, 2]


@pytest.mark.parametrize("record", [RawRecord(b"other", b""), RawRecord(b"intent", b"\xc1")])
def test_unreadable_log_record_stops_run_before_any_resend(scenario, record):
    scenario.add_dead_letters(1)
    scenario.send_record(Topic.RESENT_KEYS, record)
    with pytest.raises(UserError, match="rating-resent has a record that is corrupt or from a"):
        asyncio.run(scenario.resend())
    assert scenario.read_input_values() == []
