"""Rate-limited log lines for the games and commands that this worker rejects."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from stream_rater.engine.apply_result import ApplyResult
from stream_rater.events.dead_letter import parse_dead_letter
from stream_rater.events.event_key import EventKey, read_event_key
from stream_rater.events.raw_record import RawRecord
from stream_rater.events.rejection import Reason
from stream_rater.events.topics import Topic
from stream_rater.kafka.config import ClusterConfig
from stream_rater.ledger.records import LedgerRecord

logger = logging.getLogger(__name__)

MAX_LINES_PER_WINDOW = 10
"""The limit applies to each reason, so that a flood with one reason does not hide the others."""
WINDOW_SECONDS = 60
MAX_LOGGED_ID_LENGTH = 100
MAX_LOGGED_MESSAGE_LENGTH = 300


class RejectionLog:
    """Logs the first rejections of each reason in a window, and then the count of the others."""

    def __init__(self, cluster: ClusterConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self._cluster, self._clock = cluster, clock
        self._window_start_time = clock()
        self._rejection_counts: Counter[str] = Counter()
        """The logged and the suppressed rejections of the current window, by reason."""

    def log_dead_letters(self, dead_letters: Iterable[RawRecord], counts: Counter[Reason]) -> None:
        """Log the `dead_letters` of the ingest consumer. `counts` has their number by reason."""
        line_counts = Counter(
            {reason: self._reserve_lines(reason, count) for reason, count in counts.items()}
        )
        for dead_letter in dead_letters:
            if not line_counts.total():
                return
            _, headers = parse_dead_letter(dead_letter)
            if headers and line_counts[headers.reason]:
                line_counts[headers.reason] -= 1
                is_game = headers.topic == self._cluster.add_prefix(Topic.GAMES)
                _log_rejection(
                    "game" if is_game else "command",
                    read_event_key(dead_letter.value, Topic.GAMES if is_game else Topic.COMMANDS),
                    (headers.topic, headers.partition, headers.offset),
                    headers.reason,
                    headers.message,
                )

    def log_result(
        self, partition: int, result: ApplyResult, records: Sequence[LedgerRecord]
    ) -> None:
        """Log the rejections in the `result` of applying `records` of the ledger's `partition`."""
        for index, reason, message in result.rejections:
            if self._reserve_lines(reason, 1) and result.batch_context:
                games = result.batch_context.games
                key = EventKey(games.pool_names.get_string(index), games.game_ids.get_string(index))
                attributes = games.game_attributes[index]
                position = (
                    self._cluster.add_prefix(Topic.GAMES),
                    int(attributes["source_partition"]),
                    int(attributes["source_offset"]),
                )
                _log_rejection("game", key, position, reason, message)
        for command in result.command_results:
            if command.status == "refused" and self._reserve_lines(command.status, 1):
                # The ledger does not store a command's position in the input topic.
                position = self._cluster.add_prefix(Topic.LEDGER), partition, records[0].offset
                key = EventKey(command.pool, command.command_id)
                _log_rejection("command", key, position, command.status, command.message)

    def close_window_if_due(self) -> None:
        if self._clock() - self._window_start_time >= WINDOW_SECONDS:
            self.close_window()

    def close_window(self) -> None:
        """Log the number of suppressed lines of each reason, and reset the limits."""
        for reason, count in self._rejection_counts.items():
            if count > MAX_LINES_PER_WINDOW:
                logger.warning(
                    "suppressed %d more log lines for rejections as %s in the last %.0f s",
                    count - MAX_LINES_PER_WINDOW,
                    reason,
                    self._clock() - self._window_start_time,
                )
        self._rejection_counts.clear()
        self._window_start_time = self._clock()

    def _reserve_lines(self, reason: str, rejection_count: int) -> int:
        """Count `rejection_count` rejections, and return how many of them may be logged."""
        available_count = max(0, MAX_LINES_PER_WINDOW - self._rejection_counts[reason])
        self._rejection_counts[reason] += rejection_count
        return min(rejection_count, available_count)


def _log_rejection(
    event_type: str, key: EventKey, position: tuple[str, int, int], reason: str, message: str
) -> None:
    subject = event_type
    if key.event_id:
        subject += f" {_quote_text(key.event_id, MAX_LOGGED_ID_LENGTH)}"
    if key.pool:
        subject += f" of pool {_quote_text(key.pool, MAX_LOGGED_ID_LENGTH)}"
    quoted_message = _quote_text(message, MAX_LOGGED_MESSAGE_LENGTH)
    logger.warning(
        "rejected %s at %s[%d] offset %d as %s: %s", subject, *position, reason, quoted_message
    )


def _quote_text(text: str, max_length: int) -> str:
    r"""Return `text` in quotes, with unprintable characters escaped, truncated to `max_length`.

    >>> print(_quote_text("a\nb", 10), _quote_text("abcdef", 4))
    'a\nb' 'abcd'...
    """
    return repr(text[:max_length]) + "..." * (len(text) > max_length)
