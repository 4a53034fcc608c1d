"""The rate limit of the rejection log, and the bounds of the rejection cache and its follower."""

import asyncio
import re
import time
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import pytest
from aiokafka.errors import TopicAuthorizationFailedError

from stream_rater.engine.queries.games import GameRejection
from stream_rater.events.dead_letter import Refusal, create_dead_letter
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.rejection import Reason
from stream_rater.kafka.config import ClusterConfig
from stream_rater.worker.rejections import cpu_throttle
from stream_rater.worker.rejections import follower as follower_module
from stream_rater.worker.rejections.cache import MAX_CACHED_REJECTIONS, RejectionCache
from stream_rater.worker.rejections.follower import DeadLetterFollower
from stream_rater.worker.rejections.log import MAX_LINES_PER_WINDOW, WINDOW_SECONDS, RejectionLog
from tests.support.invalid_records import encode_event

INVALID = GameRejection(Reason.INVALID, "cause")


def make_dead_letter(event, reason=Reason.INVALID, message="cause", topic="game-finished"):
    headers = Refusal(topic, 1, 42, reason, message)
    return create_dead_letter(RawRecord(None, encode_event(event)), headers, 8 << 20)


def follow_polls(follower, polls):
    """Run `follower` on a consumer that returns each of `polls` from one `getmany`."""
    remaining_polls = iter(polls)

    async def getmany(timeout_ms):
        if (records := next(remaining_polls, None)) is None:
            raise EOFError
        return {"partition": [records]}

    async def run_follower():
        consumer = SimpleNamespace(
            getmany=getmany, get_positions=dict, get_partition_lags=dict, get_lag=lambda: 1
        )
        await follower._throttle.run_measured(follower._follow_topic(consumer))

    with pytest.raises(EOFError):
        asyncio.run(run_follower())


def cache_dead_letters(dead_letters):
    """Pass `dead_letters` to a new follower, and return it and its cache."""
    cache = RejectionCache()
    follower = DeadLetterFollower(ClusterConfig(), cache)
    follower._limit_lag = lambda consumer: None
    records = (SimpleNamespace(**record._asdict(), timestamp=0) for record in dead_letters)
    follow_polls(follower, [records])
    del follower._limit_lag
    return follower, cache


@pytest.fixture
def cpu_clock(monkeypatch):
    """Replace the throttle's clock, and record its pauses."""
    clock = SimpleNamespace(seconds=0, pause_seconds=[])

    async def record_pause(seconds):
        clock.pause_seconds.append(seconds)

    monkeypatch.setattr(cpu_throttle, "time", SimpleNamespace(thread_time=lambda: clock.seconds))
    monkeypatch.setattr(cpu_throttle, "asyncio", SimpleNamespace(sleep=record_pause))
    return clock


def test_log_limits_each_reason_and_reports_suppressed_count(caplog):
    clock = SimpleNamespace(time=0)
    log = RejectionLog(ClusterConfig(), lambda: clock.time)
    invalid, too_large = make_dead_letter({"game_id": 7}), make_dead_letter({}, Reason.TOO_LARGE)
    log.log_dead_letters([invalid] * 6, Counter({Reason.INVALID: 6}))
    log.close_window_if_due()
    counts = Counter({Reason.INVALID: 994, Reason.TOO_LARGE: 1})
    log.log_dead_letters([*[invalid] * 994, too_large], counts)
    clock.time = WINDOW_SECONDS
    log.close_window_if_due()
    log.log_dead_letters([invalid], Counter({Reason.INVALID: 1}))
    log.close_window()
    line = "rejected game '7' of pool 'default' at game-finished[1] offset 42 as invalid: 'cause'"
    assert caplog.messages == [
        *[line] * MAX_LINES_PER_WINDOW,
        "rejected game of pool 'default' at game-finished[1] offset 42 as too_large: 'cause'",
        "suppressed 990 more log lines for rejections as invalid in the last 60 s",
        line,
    ]


def test_log_escapes_and_truncates_user_text(caplog):
    text = "a\nERROR \x1b[2J\u202e" + "x" * 200
    dead_letter = make_dead_letter({"game_id": text, "pool": text}, message=text * 2)
    RejectionLog(ClusterConfig()).log_dead_letters([dead_letter], Counter({Reason.INVALID: 1}))
    (line,) = caplog.messages
    assert line.isprintable()
    assert line.count(r"'a\nERROR \x1b[2J\u202e") == 3
    assert len(re.findall(r"x'\.\.\.", line)) == 3


def test_cache_keeps_newest_rejection_of_each_game():
    cache, too_late = RejectionCache(), GameRejection(Reason.TOO_LATE, "late")
    cache.add_rejection("a", "bc", too_late, 2)
    cache.add_rejection("a", "bc", INVALID, 1)
    assert (cache.get_rejection("a", "bc"), cache.get_rejection("ab", "c")) == (too_late, None)
    cache.add_rejection("a", "bc", INVALID, 3)
    assert cache.get_rejection("a", "bc") == INVALID


def test_cache_with_longest_ids_and_messages_evicts_oldest_within_40_mb():
    cache, pool = RejectionCache(), "🎲" * 256
    rejection = GameRejection(Reason.INVALID, "x" + "🎲" * 500)
    tracemalloc.start()
    try:
        for index in range(MAX_CACHED_REJECTIONS + 1):
            cache.add_rejection(pool, str(index), rejection, 1_700_000_000_000 + index)
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated_bytes < 40_000_000
    assert cache.get_rejection(pool, "0") is None
    assert cache.get_rejection(pool, "1").message == "x" + "🎲" * 124


def test_follower_ignores_conflicts_commands_and_foreign_records():
    _, cache = cache_dead_letters(
        [
            make_dead_letter({"game_id": "conflict"}, Reason.CONFLICT),
            make_dead_letter({"game_id": "command"}, topic="rating-command"),
            RawRecord(None, encode_event({"game_id": "foreign"})),
            make_dead_letter({"game_id": "invalid"}),
        ]
    )
    game_ids = "conflict", "command", "foreign", "invalid"
    rejections = [cache.get_rejection("default", game_id) for game_id in game_ids]
    assert rejections == [None, None, None, INVALID]


def test_follower_under_flood_uses_bounded_cpu_share():
    dead_letters = [make_dead_letter({"game_id": 1})] * 5000
    start_time, start_cpu_time = time.monotonic(), time.thread_time()
    cache_dead_letters(dead_letters)
    assert (time.thread_time() - start_cpu_time) / (time.monotonic() - start_time) < 0.2


def test_follower_pauses_for_cpu_time_of_polls_shorter_than_time_slice(cpu_clock):
    def decompress_polls():
        for _ in range(6):
            cpu_clock.seconds += 0.0007
            yield []

    follow_polls(DeadLetterFollower(ClusterConfig(), RejectionCache()), decompress_polls())
    assert cpu_clock.pause_seconds == pytest.approx([9 * 0.0021] * 2)


def test_throttle_excludes_cpu_time_of_other_tasks_and_forwards_cancellation(cpu_clock):
    throttle = cpu_throttle.CpuThrottle(0.5)

    async def wait_for_cancellation():
        cpu_clock.seconds += 1
        try:
            await asyncio.Event().wait()
        finally:
            cpu_clock.seconds += 2
            await throttle.pause_if_due()

    async def run_scenario():
        asyncio.get_running_loop().call_soon(setattr, cpu_clock, "seconds", 100)
        async with asyncio.timeout(0.01):
            await throttle.run_measured(wait_for_cancellation())

    with pytest.raises(TimeoutError):
        asyncio.run(run_scenario())
    assert cpu_clock.pause_seconds == [3]


@pytest.mark.parametrize(
    ("padding_bytes", "expected_lag"), [(0, MAX_CACHED_REJECTIONS - 5), (1 << 20, 32 - 5)]
)
def test_follower_skips_oldest_backlog_of_flooded_partition_only(padding_bytes, expected_lag):
    follower, _ = cache_dead_letters([make_dead_letter({"x": " " * padding_bytes})] * 32)
    positions, end_offsets = {"flooded": 32, "quiet": 0}, {"flooded": 1_000_000, "quiet": 5}
    consumer = SimpleNamespace(
        get_positions=positions.copy,
        get_partition_lags=lambda: {key: end_offsets[key] - positions[key] for key in positions},
        get_lag=lambda: sum(end_offsets.values()) - sum(positions.values()),
        seek=positions.__setitem__,
    )
    follower._limit_lag(consumer)
    assert positions == {"flooded": 1_000_000 - expected_lag, "quiet": 0}


def test_follower_logs_and_retries_after_denied_read(monkeypatch, caplog):
    outcomes = [TopicAuthorizationFailedError("dead-letter"), KeyError(), asyncio.CancelledError()]

    def open_consumer(cluster, **options):
        raise outcomes.pop(0)

    monkeypatch.setattr(follower_module, "open_consumer", open_consumer)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(DeadLetterFollower(ClusterConfig(), RejectionCache()).run())
    assert "Kafka denied access (topic: dead-letter)" in caplog.messages[0]
    assert [bool(record.exc_info) for record in caplog.records] == [False, True]
