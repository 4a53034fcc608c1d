"""The delay between the ingest consumer's fetches, which batches dense traffic.

Each fetch causes a ledger write and then an output write per ledger partition. With one game per
fetch, dense traffic would saturate the CPUs. Sparse traffic gets no delay.

The delay depends on the arrival rate. It must not depend on the games per fetch, which the delay
itself increases: it would then stay at its maximum after a burst.
"""

import math

MAX_INTERVAL_SECONDS = 0.04
MAX_WRITE_LATENCIES = 10
"""The interval's limit as a multiple of the write latency. The writes that follow a fetch take
several times that latency, and should finish before the next fetch."""
MIN_DELAYED_LOAD, FULLY_DELAYED_LOAD = 0.4, 1.0
"""The interval grows linearly between these loads. The load is the number of games that arrive
during one write."""
RATE_WINDOW_SECONDS = 0.25
"""The time constant of the arrival rate's exponential moving average."""
MAX_SAMPLED_GAME_COUNT = 50


class FetchInterval:
    """Derives the interval from moving averages of the recent ledger writes.

    >>> interval = FetchInterval()
    >>> for second, game_count in enumerate((20, 1, 0)):
    ...     for index in range(100):
    ...         interval.record_write(game_count, second + index / 100, duration_seconds=0.002)
    ...     print(round(interval.seconds, 3))
    0.02
    0.0
    0.0
    """

    def __init__(self) -> None:
        self._mean_write_seconds = self._games_per_second = 0.0
        self._last_write_time = -math.inf

    @property
    def seconds(self) -> float:
        load = self._games_per_second * self._mean_write_seconds
        fraction = (load - MIN_DELAYED_LOAD) / (FULLY_DELAYED_LOAD - MIN_DELAYED_LOAD)
        max_seconds = min(MAX_WRITE_LATENCIES * self._mean_write_seconds, MAX_INTERVAL_SECONDS)
        return max_seconds * min(max(fraction, 0), 1)

    def record_write(self, game_count: int, start_time: float, duration_seconds: float) -> None:
        # Cap the samples, so that one burst or one slow write does not delay many later fetches.
        self._games_per_second *= math.exp(
            (self._last_write_time - start_time) / RATE_WINDOW_SECONDS
        )
        self._games_per_second += min(game_count, MAX_SAMPLED_GAME_COUNT) / RATE_WINDOW_SECONDS
        self._last_write_time = start_time
        write_seconds = min(duration_seconds, MAX_INTERVAL_SECONDS)
        self._mean_write_seconds += (write_seconds - self._mean_write_seconds) / 16
