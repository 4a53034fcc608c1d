"""The limit on the entries that the open rebuilds of one shard buffer in total."""

from stream_rater.engine.pool import rebuild_buffer
from stream_rater.engine.pool.pool import Pool


class OpenRebuilds:
    """Tracks the pools with a rebuild, so that enforcing the limit does not visit every pool."""

    def __init__(self) -> None:
        self.pools: dict[str, Pool] = {}
        """May include pools whose rebuild has ended, until the next `enforce_limit`."""

    def track_pool(self, pool: Pool) -> None:
        """Include `pool` in the limit if it has an open rebuild."""
        if pool.rebuild_buffer:
            self.pools[pool.name] = pool

    def enforce_limit(self) -> bool:
        """Cancel all rebuilds if they exceed `MAX_BUFFERED_BYTES`, and return whether they did.

        The total only grows between two control entries. So cancelling all, unlike cancelling
        some, has the same result however the games are split into batches.
        """
        total_bytes = 0
        for pool in list(self.pools.values()):
            if pool.rebuild_buffer:
                total_bytes += pool.rebuild_buffer.buffered_bytes
            else:
                del self.pools[pool.name]
        if exceeds_limit := total_bytes > rebuild_buffer.MAX_BUFFERED_BYTES:
            self.cancel_all()
        return exceeds_limit

    def cancel_all(self) -> None:
        for pool in self.pools.values():
            pool.rebuild_buffer = None
        self.pools.clear()
