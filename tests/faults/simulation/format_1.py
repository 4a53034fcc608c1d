"""The state that a release with transactional output and checkpoint format 1 leaves behind."""

import zlib

import msgspec

from stream_rater.events.topics import OUTPUT_TOPICS
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import PartialPublish
from stream_rater.ledger.records import MAX_MICRO_BATCH_BYTES, split_into_micro_batches
from stream_rater.worker.partition.output_splitter import split_into_writes
from tests.faults.simulation.broker import Batch
from tests.faults.simulation.kafka import select_records


def publish_with_format_1(broker, topics, rng):
    """Publish `broker.ledger`, or all but the end of its last result, and commit a checkpoint."""
    applier, producer = LedgerApplier(partition_count=1), broker.init_producer_id()
    # `tally` and `unfinished` are the stored names of `position` and `partial_publish`.
    checkpoint = {"format": 1, "partitions": 1, "unfinished": None}
    for micro_batch in split_into_micro_batches(broker.ledger, MAX_MICRO_BATCH_BYTES):
        result, start_offset = applier.apply_records(micro_batch), micro_batch[0].offset
        # With one partition per topic, the records are in publishing order.
        progress = PartialPublish(start_offset, 0, {topic: [0] for topic in OUTPUT_TOPICS})
        records = [
            (item.topic, record)
            for write in split_into_writes(result, applier.position, progress, topics)
            for item in write
            for record in select_records(item)
        ]
        if applier.position.offset == len(broker.ledger) and records[1:] and rng.random() < 0.7:
            records = records[: rng.randrange(1, len(records))]
            checkpoint["unfinished"] = {"start": start_offset, "sent": len(records)}
        for topic, record in records:
            broker.append_output(topic, 0, Batch(producer, [record]))
    fields = msgspec.json.encode(checkpoint | {"tally": applier.position}).removesuffix(b"}")
    broker.append_checkpoint(producer, b'%b,"checksum":%d}' % (fields, zlib.crc32(fields)))
