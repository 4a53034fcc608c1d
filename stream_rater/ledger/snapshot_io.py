"""Saving and loading snapshots in chunks. An incomplete or corrupt snapshot is never loaded."""

import asyncio
import contextlib
import uuid
from collections import deque
from collections.abc import AsyncIterator

import numpy as np
from zlib_ng.zlib_ng import crc32

from stream_rater.engine.shard import Shard
from stream_rater.engine.snapshot import ShardLoader, UnreadableSnapshotError
from stream_rater.events.raw_record import OffsetRange
from stream_rater.jit.array_types import ByteArray
from stream_rater.ledger.applier import LedgerApplier
from stream_rater.ledger.checkpoint import SnapshotLocation
from stream_rater.ledger.interfaces import LedgerReader, PartitionStorage
from stream_rater.ledger.snapshot_process import fork_snapshot_process


async def save_snapshot(
    applier: LedgerApplier, storage: PartitionStorage, chunk_bytes: int
) -> SnapshotLocation:
    """Write a snapshot of `applier`'s shard, in chunks of at most `chunk_bytes`.

    The state is captured before the first `await`, so `applier` may keep applying records.
    """
    snapshot_id, position, checksum = uuid.uuid4().hex, applier.position, 0
    async with fork_snapshot_process(applier.shard) as (header_bytes, content_bytes, read_bytes):

        async def read_chunks() -> AsyncIterator[bytes]:
            nonlocal checksum
            for section_bytes in (header_bytes, content_bytes):
                for byte_offset in range(0, section_bytes, chunk_bytes):
                    chunk = await read_bytes(min(chunk_bytes, section_bytes - byte_offset))
                    checksum = crc32(chunk, checksum)
                    yield chunk

        offset_range = await storage.write_snapshot_chunks(snapshot_id, read_chunks())
    total_bytes = header_bytes + content_bytes
    return SnapshotLocation(
        snapshot_id, *offset_range, header_bytes, total_bytes, checksum, position
    )


async def load_snapshot(reader: LedgerReader, location: SnapshotLocation) -> Shard:
    """Return the shard stored at `location`, or raise `UnreadableSnapshotError`.

    Chunks are copied directly into the shard's tables, so the shard is never in memory twice.
    """
    header, checksum, received_bytes = bytearray(), 0, 0
    loader, unfilled_buffers = None, deque[ByteArray]()
    # A no-op task, so that there is always a previous copy to await.
    pending_copy: asyncio.Future[None] = asyncio.create_task(asyncio.sleep(0))
    offset_range = OffsetRange(location.start_offset, location.end_offset)
    chunks = reader.read_snapshot_chunks(location.id, offset_range)
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            checksum, received_bytes = crc32(chunk, checksum), received_bytes + len(chunk)
            if loader:
                # Page faults make the copy slow, so it overlaps with fetching the next chunk.
                await pending_copy
                pending_copy = asyncio.get_running_loop().run_in_executor(
                    None, _copy_into_buffers, unfilled_buffers, chunk
                )
                continue
            header += chunk
            if len(header) == location.header_bytes:
                loader = ShardLoader(bytes(header), location.total_bytes - len(header))
                unfilled_buffers.extend(loader.table_buffers)
    await pending_copy
    if not loader or received_bytes != location.total_bytes:
        raise UnreadableSnapshotError(
            f"snapshot is incomplete: expected {location.total_bytes} bytes, read {received_bytes}"
        )
    if checksum != location.checksum:
        raise UnreadableSnapshotError(
            f"snapshot checksum mismatch: expected {location.checksum}, computed {checksum}"
        )
    return await asyncio.to_thread(loader.build_shard)


def _copy_into_buffers(unfilled_buffers: deque[ByteArray], chunk: bytes) -> None:
    """Copy `chunk` to the front of `unfilled_buffers`, and remove the part that it fills."""
    source = np.frombuffer(chunk, np.uint8)
    while len(source) and unfilled_buffers:
        buffer = unfilled_buffers.popleft()
        byte_count = min(len(buffer), len(source))
        buffer[:byte_count], source = source[:byte_count], source[byte_count:]
        if byte_count < len(buffer):
            unfilled_buffers.appendleft(buffer[byte_count:])
