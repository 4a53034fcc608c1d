"""Fills the rejection cache from the dead letter topic.

Any worker may reject a game, and any worker may become its pool's owner. So every worker reads
every partition, outside any consumer group, and the cache needs no storage of its own.
"""

import logging
from collections.abc import Iterable
from itertools import chain
from typing import Any

from stream_rater.engine.queries.games import GameRejection
from stream_rater.errors import RESOURCE_ERRORS, UserError
from stream_rater.events.dead_letter import parse_dead_letter
from stream_rater.events.event_key import read_event_key
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.rejection import Reason
from stream_rater.events.topics import Topic
from stream_rater.kafka.client.aiokafka_patches import BATCH_ITERATOR_OPTIONS
from stream_rater.kafka.client.connections import MAX_PARTITION_FETCH_BYTES, open_consumer
from stream_rater.kafka.client.consumer import Consumer
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.errors import KAFKA_ERRORS, format_error
from stream_rater.kafka.retry import Backoff
from stream_rater.worker.fair_shares import allocate_fair_shares
from stream_rater.worker.rejections.cache import MAX_CACHED_REJECTIONS, RejectionCache
from stream_rater.worker.rejections.cpu_throttle import CpuThrottle

logger = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 32 << 20
"""After reading this much without catching up, the follower skips all but about as much again."""
MAX_CPU_SHARE = 0.1
"""The fraction of the event loop's time that decompressing and parsing dead letters may take."""
FETCH_INTERVAL_SECONDS = 0.2
"""The delay between two fetches from one broker. With the fetch size, it bounds the bandwidth."""
MAX_BACKOFF_SECONDS = 30
_POLL_TIMEOUT_MS = 60_000


class DeadLetterFollower:
    def __init__(self, cluster: ClusterConfig, cache: RejectionCache) -> None:
        self._cluster, self._cache = cluster, cache
        self._games_topic_name = cluster.add_prefix(Topic.GAMES)
        self._backoff = Backoff(cluster.timeouts.initial_backoff_seconds, MAX_BACKOFF_SECONDS)
        self._throttle = CpuThrottle(MAX_CPU_SHARE)
        self._backlog_record_count = self._backlog_bytes = 0
        """What has been read since the follower last had no lag or reached `MAX_BACKLOG_BYTES`."""

    async def run(self) -> None:
        """Follow the topic until cancelled. Retries after any error, because rating must go on."""
        while True:
            try:
                await self._connect_and_follow()
            except Exception as error:
                logger.warning(
                    "cannot read the dead letters, so a rejected game may be `not_seen`; "
                    "retrying: %s",
                    format_error(error),
                    exc_info=not isinstance(error, (*KAFKA_ERRORS, *RESOURCE_ERRORS, UserError)),
                )
                await self._backoff.wait()

    async def _connect_and_follow(self) -> None:
        timeouts = self._cluster.timeouts
        async with open_consumer(
            self._cluster,
            # The first fetch reports the lag, which `_limit_lag` then skips.
            auto_offset_reset="earliest",
            fetch_max_bytes=MAX_PARTITION_FETCH_BYTES,
            # A fetch of idle partitions delays a backlog in the others by up to this long.
            fetch_max_wait_ms=int(timeouts.request_seconds * 1000 / 10),
            consumer_timeout_ms=_POLL_TIMEOUT_MS,
            # This is the delay until an added partition is read.
            metadata_max_age_ms=int(timeouts.session_seconds * 1000),
            **BATCH_ITERATOR_OPTIONS,
        ) as consumer:
            consumer.set_fetch_interval(lambda: FETCH_INTERVAL_SECONDS)
            consumer.subscribe([self._cluster.add_prefix(Topic.DEAD_LETTERS)])
            await self._throttle.run_measured(self._follow_topic(consumer))

    async def _follow_topic(self, consumer: Consumer) -> None:
        while True:
            fetched_records = await consumer.getmany(timeout_ms=_POLL_TIMEOUT_MS)
            await self._throttle.pause_if_due()
            await self._cache_records(chain.from_iterable(chain(*fetched_records.values())))
            self._limit_lag(consumer)
            if not consumer.get_lag():
                self._backoff.reset()

    async def _cache_records(self, records: Iterable[Any]) -> None:
        for record in records:
            dead_letter = RawRecord(record.key, record.value, record.headers)
            self._backlog_record_count += 1
            self._backlog_bytes += dead_letter.size_bytes
            self._cache_dead_letter(dead_letter, record.timestamp)
            await self._throttle.pause_if_due()

    def _cache_dead_letter(self, dead_letter: RawRecord, timestamp_ms: int) -> None:
        _, headers = parse_dead_letter(dead_letter)
        # The id of a `conflict` belongs to the original game, which was accepted.
        if (
            not headers
            or headers.topic != self._games_topic_name
            or headers.reason is Reason.CONFLICT
        ):
            return
        pool, game_id = read_event_key(dead_letter.value, Topic.GAMES)
        if pool and game_id:
            rejection = GameRejection(headers.reason, headers.message)
            self._cache.add_rejection(pool, game_id, rejection, timestamp_ms)

    def _limit_lag(self, consumer: Consumer) -> None:
        """Skip the oldest unread dead letters, so that a backlog does not delay the newest ones."""
        max_lag = MAX_CACHED_REJECTIONS
        if self._backlog_bytes >= MAX_BACKLOG_BYTES:
            max_lag = min(max_lag, self._backlog_record_count)
        if self._backlog_bytes >= MAX_BACKLOG_BYTES or not consumer.get_lag():
            self._backlog_record_count = self._backlog_bytes = 0
        positions, lags = consumer.get_positions(), consumer.get_partition_lags()
        for partition, allowed_lag in allocate_fair_shares(lags, max_lag).items():
            if skipped_count := lags[partition] - int(allowed_lag):
                consumer.seek(partition, positions[partition] + skipped_count)
                logger.info("skipping older dead letters; their games have the status `not_seen`")
