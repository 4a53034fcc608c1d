"""The totals of the games' ignored fields, and a warning for each near miss or malformed field."""

import logging
from collections import Counter

from stream_rater.batches.game_event_decoder import IgnoredField

MAX_LOGGED_NEAR_MISSES = 100

logger = logging.getLogger(__name__)


class IgnoredFieldTracker:
    def __init__(self) -> None:
        self.counts_by_expected_name: Counter[str] = Counter()
        """The key is a field of a game, or empty for the fields that resemble none."""
        self._logged_names: set[str] = set()

    def record_fields(self, counts: Counter[IgnoredField]) -> None:
        """Add `counts` to the totals, and log a hint on the first occurrence of each name."""
        for field, count in counts.items():
            name, expected_name = field
            self.counts_by_expected_name[expected_name] += count
            if (
                expected_name
                and name not in self._logged_names
                and (field.is_malformed or len(self._logged_names) < MAX_LOGGED_NEAR_MISSES)
            ):
                self._logged_names.add(name)
                logger.warning(
                    "ignoring %s of a game: %s",
                    "a malformed entry" if field.is_malformed else "an unknown field",
                    field.format_hint(),
                )
