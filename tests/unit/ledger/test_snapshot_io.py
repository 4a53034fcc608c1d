"""Loading a snapshot from its chunks."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from stream_rater.engine.snapshot import UnreadableSnapshotError
from stream_rater.ledger.checkpoint import LedgerPosition, SnapshotLocation
from stream_rater.ledger.snapshot_io import load_snapshot


def test_header_in_many_chunks_is_read_in_linear_time():
    chunk, chunk_count = bytes(1024), 16_384

    async def read_snapshot_chunks(snapshot_id, offset_range):
        for _ in range(chunk_count):
            yield chunk

    # The last byte of the header is missing, so the header is never parsed.
    header_bytes = len(chunk) * chunk_count + 1
    location = SnapshotLocation(
        "s", 0, chunk_count, header_bytes, header_bytes, 0, LedgerPosition()
    )
    reader = SimpleNamespace(read_snapshot_chunks=read_snapshot_chunks)
    start_seconds = time.thread_time()
    with pytest.raises(UnreadableSnapshotError, match=f"read {header_bytes - 1}"):
        asyncio.run(load_snapshot(reader, location))
    # One copy of the header per chunk would total 137 GB.
    assert time.thread_time() - start_seconds < 2
