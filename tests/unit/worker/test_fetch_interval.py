"""The fetch interval in a closed loop, where a fetch returns the games since the last one."""

import pytest

from stream_rater.worker.ingest.fetch_interval import MAX_INTERVAL_SECONDS, FetchInterval

WRITE_SECONDS = 0.007


def simulate_fetches(phases):
    """Return the final interval after each `(games per second, seconds)` of `phases` in turn."""
    interval, now = FetchInterval(), 0.0
    for games_per_second, duration_seconds in phases:
        end_time = now + duration_seconds
        while now < end_time:
            cycle_seconds = max(WRITE_SECONDS + interval.seconds, 1 / games_per_second)
            now += cycle_seconds
            interval.record_write(round(games_per_second * cycle_seconds), now, WRITE_SECONDS)
    return interval.seconds


@pytest.mark.parametrize(
    ("phases", "expected_seconds"),
    [([(50, 5)], 0), ([(500, 5)], MAX_INTERVAL_SECONDS), ([(500, 5), (50, 2)], 0)],
    ids=["sparse", "dense", "sparse_after_dense"],
)
def test_interval_depends_only_on_current_arrival_rate(phases, expected_seconds):
    assert simulate_fetches(phases) == expected_seconds
