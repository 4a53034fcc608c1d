"""Readers for the files in samples/. A sample's directory is named `<kind>-<format version>`."""

import asyncio
import zlib
from pathlib import Path

import pytest

from scripts.write_format_samples import OUTPUT_POSITION_FORMAT
from stream_rater.engine.snapshot import SNAPSHOT_FORMAT_VERSION
from stream_rater.ledger import snapshot_io
from stream_rater.ledger.checkpoint import (
    CHECKPOINT_FORMAT_VERSION,
    LedgerPosition,
    SnapshotLocation,
)
from stream_rater.ledger.records import BASE_FORMAT_VERSION, LedgerRecord, decode_entry

SAMPLES_DIRECTORY = Path(__file__).with_name("samples")
PARTITION_COUNT = 4
CURRENT_FORMAT_BY_KIND = {
    **dict.fromkeys(
        ["ledger", "commands-ledger", "rebuild-ledger", "halts-ledger"], BASE_FORMAT_VERSION
    ),
    **dict.fromkeys(["snapshot", "commands-snapshot", "rebuild-snapshot"], SNAPSHOT_FORMAT_VERSION),
    # `mark` is the stored name of a checkpoint.
    **dict.fromkeys(["mark", "full-checkpoint"], CHECKPOINT_FORMAT_VERSION),
    "output-position": OUTPUT_POSITION_FORMAT,
}


def parametrize_samples(kind):
    """Run a test on the sample of every format version of `kind`, passed as `sample`."""
    samples = sorted(SAMPLES_DIRECTORY.glob(f"{kind}-*"))
    assert samples, f"no sample of kind {kind!r} in {SAMPLES_DIRECTORY}"
    return pytest.mark.parametrize("sample", samples, ids=lambda path: path.name)


def get_current_sample(kind):
    """Return the sample of `kind` in the format that this release writes."""
    return SAMPLES_DIRECTORY / f"{kind}-{CURRENT_FORMAT_BY_KIND[kind]}"


def read_record_values(sample):
    record_count = len(list(sample.glob("*.bin")))
    return [(sample / f"{offset}.bin").read_bytes() for offset in range(record_count)]


def decode_record(value):
    return decode_entry([LedgerRecord(0, 0, value)], PARTITION_COUNT)


def read_entries(sample):
    return [decode_record(value) for value in read_record_values(sample)]


def read_snapshot_chunks(sample):
    return [(sample / name).read_bytes() for name in ("header.bin", "tables.bin")]


def load_snapshot(chunks, written_chunks=None):
    """Load `chunks` as a worker does, with a checkpoint that describes `written_chunks`.

    By default the checkpoint describes `chunks`.
    """

    class ChunkReader:
        async def read_snapshot_chunks(self, *_):
            for chunk in chunks:
                yield chunk

    written_chunks = written_chunks or chunks
    content = b"".join(written_chunks)
    location = SnapshotLocation(
        "id", 0, 2, len(written_chunks[0]), len(content), zlib.crc32(content), LedgerPosition()
    )
    return asyncio.run(snapshot_io.load_snapshot(ChunkReader(), location))
