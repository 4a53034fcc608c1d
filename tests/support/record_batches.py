"""Record batches that are encoded byte by byte, including those that no client library writes."""

import asyncio
import struct
import time
import zlib
from compression import zstd

import cramjam
import google_crc32c
import lz4.frame
from aiokafka import TopicPartition
from aiokafka.codec import snappy_encode
from aiokafka.record.util import encode_varint_py

from stream_rater.kafka.client.connections import open_client
from stream_rater.kafka.config import Timeouts
from stream_rater.kafka.producer.producer import Producer
from tests.support.polling import TIMEOUT_SECONDS

CODEC_IDS = {"none": 0, "gzip": 1, "snappy": 2, "xerial": 2, "lz4": 3, "zstd": 4}
_TIMESTAMP_MS = time.time_ns() // 1_000_000
"""The current time, because retention deletes a segment whose timestamps are old."""


def encode_varint(value):
    data = bytearray()
    encode_varint_py(value, data.append)
    return bytes(data)


def encode_field(field):
    return encode_varint(-1) if field is None else encode_varint(len(field)) + field


def encode_record(offset_delta, value, key=None, header=(b"", None), header_count=0, attributes=0):
    """Return a record that has `header_count` copies of `header`."""
    body = bytes([attributes, 0]) + encode_varint(offset_delta)
    body += encode_field(key) + encode_field(value) + encode_varint(header_count)
    if header_count:
        body += b"".join(map(encode_field, header)) * header_count
    return encode_field(body)


def compress_records(codec, records):
    """Compress the iterable `records`. With gzip and zstd, only one is in memory at a time."""
    match codec:
        case "gzip" | "zstd":
            compressor = zstd.ZstdCompressor() if codec == "zstd" else zlib.compressobj(1, wbits=31)
            return b"".join(map(compressor.compress, records)) + compressor.flush()
        case "lz4":
            return lz4.frame.compress(b"".join(records), block_linked=False, store_size=False)
        case "snappy":
            return bytes(cramjam.snappy.compress_raw(b"".join(records)))
        case "xerial":
            return snappy_encode(b"".join(records))
    return b"".join(records)


def encode_batch(codec, payload, record_count, base_offset=0):
    """Return a batch with a valid CRC, whose compressed records are `payload`."""
    header_fields = record_count - 1, _TIMESTAMP_MS, _TIMESTAMP_MS, -1, -1, -1, record_count
    body = struct.pack(">hiqqqhii", CODEC_IDS.get(codec, codec), *header_fields) + payload
    return (
        struct.pack(">qiibI", base_offset, 9 + len(body), -1, 2, google_crc32c.value(body)) + body
    )


def encode_value_batch(codec, values, base_offset=0):
    """Return a batch with one record for each of the sequence `values`."""
    records = (encode_record(index, value) for index, value in enumerate(values))
    return encode_batch(codec, compress_records(codec, records), len(values), base_offset)


def send_batches(cluster, topic, partition, batches):
    """Produce the encoded `batches` to `partition` of the unprefixed `topic`."""

    async def produce_batches():
        async with asyncio.timeout(TIMEOUT_SECONDS), open_client(cluster) as client:
            producer = Producer(client, Timeouts())
            for batch in batches:
                producer.enqueue_batch(
                    TopicPartition(cluster.add_prefix(topic), partition),
                    int.from_bytes(batch[57:61]),
                    lambda _, batch=batch: batch,
                )
            await producer.flush()

    asyncio.run(produce_batches())
