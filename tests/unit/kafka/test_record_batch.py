"""The batch encoders and the compiled partitioner give the same results as aiokafka's."""

from unittest import mock

import numpy as np
import pytest
from aiokafka.partitioner import murmur2
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder
from hypothesis import given
from hypothesis import strategies as st

from stream_rater.batches.record_columns import RecordColumns
from stream_rater.columnar.string_array import StringArray
from stream_rater.events.raw_record import RawRecord
from stream_rater.kafka.config import Compression
from stream_rater.kafka.producer.compression import CODECS
from stream_rater.kafka.producer.partitioner import compute_partitions
from stream_rater.kafka.producer.producer_state import ProducerSequence
from stream_rater.kafka.producer.record_batch import (
    compute_record_byte_offsets,
    encode_column_batch,
    encode_record_batch,
)

TIMESTAMP_MS = 1_700_000_000_000
SEQUENCE = ProducerSequence(producer_id=7, epoch=3, sequence=11)
# The values of the lowest three attribute bits, from Kafka's documentation of the record batch.
CODEC_IDS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
# The lengths are on both sides of each boundary at which a varint needs another byte.
BYTE_STRINGS = st.binary(max_size=80) | st.sampled_from([8191, 8192, 2**20 - 1, 2**20]).map(bytes)


def encode_with_aiokafka(records):
    # Format v2, no compression, no transaction, and a 1 GiB size limit.
    builder = DefaultRecordBatchBuilder(2, 0, False, *SEQUENCE, 1 << 30)
    for offset, (key, value, headers) in enumerate(records):
        builder.append(offset, TIMESTAMP_MS, key, value, list(headers))
    return bytes(builder.build())


def assert_batch_matches_aiokafka(batch_data, records, compression):
    uncompressed_batch = encode_with_aiokafka(records)
    assert decode_batch(batch_data) == decode_batch(uncompressed_batch)
    # Only the strings of zeros are this long, and they are always compressible.
    is_compressible = compression is not Compression.NONE and len(uncompressed_batch) > 8000
    if is_compressible or batch_data != uncompressed_batch:
        assert DefaultRecordBatch(batch_data).compression_type == CODEC_IDS[compression]
        assert len(batch_data) < len(uncompressed_batch)


def freeze_clock():
    return mock.patch("time.time_ns", return_value=TIMESTAMP_MS * 1_000_000)


def decode_batch(batch_data):
    batch = DefaultRecordBatch(batch_data)
    assert batch.validate_crc()
    producer_fields = (
        batch.is_transactional,
        batch.producer_id,
        batch.producer_epoch,
        batch.base_sequence,
    )
    return producer_fields, [
        (record.offset, record.timestamp, record.key, record.value, record.headers)
        for record in batch
    ]


@pytest.mark.parametrize("compression", CODECS)
@given(
    st.lists(st.tuples(BYTE_STRINGS, BYTE_STRINGS), min_size=1, max_size=4),
    st.integers(1, 40),
    st.none() | st.tuples(st.text(max_size=80), BYTE_STRINGS),
)
def test_encode_column_batch_matches_aiokafka_builder(
    compression, pairs, padding_factor, last_header
):
    # Up to 120 more records, because an offset delta of 64 or more needs a second varint byte.
    pairs = pairs + [(b"key", b"value")] * padding_factor * 3
    columns = RecordColumns.from_pairs([(b"unselected", b"record"), *pairs])
    record_indices = np.arange(1, len(pairs) + 1)
    capacity_bytes = compute_record_byte_offsets(*columns, record_indices)[-1]
    with freeze_clock():
        batch_data = encode_column_batch(
            *columns, record_indices, capacity_bytes, last_header, compression, SEQUENCE
        )
    records = [RawRecord(key, value) for key, value in pairs]
    records[-1] = records[-1]._replace(headers=[last_header] if last_header else [])
    assert_batch_matches_aiokafka(batch_data, records, compression)


@pytest.mark.parametrize("compression", CODECS)
@given(
    st.lists(
        st.builds(
            RawRecord,
            st.none() | BYTE_STRINGS,
            st.none() | BYTE_STRINGS,
            st.lists(st.tuples(st.text(max_size=20), st.none() | st.binary()), max_size=2),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_encode_record_batch_matches_aiokafka_builder(compression, records):
    with freeze_clock():
        batch_data = encode_record_batch(records, compression, SEQUENCE)
    assert_batch_matches_aiokafka(batch_data, records, compression)


@pytest.mark.parametrize("compression", CODECS)
def test_encode_record_batch_with_random_bytes_is_no_larger_than_uncompressed(compression):
    records = [RawRecord(None, np.random.default_rng(0).bytes(8 << 20))]
    batch_data = encode_record_batch(records, compression, SEQUENCE)
    assert len(batch_data) <= len(encode_with_aiokafka(records))


@given(st.lists(st.binary(max_size=40)), st.integers(1, 100))
def test_compute_partitions_matches_aiokafka_murmur2(keys, partition_count):
    expected_partitions = [(murmur2(key) & 0x7FFFFFFF) % partition_count for key in keys]
    assert (
        compute_partitions(StringArray.from_bytes(keys), partition_count).tolist()
        == expected_partitions
    )
