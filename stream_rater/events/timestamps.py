"""The rule for every timestamp in the input, and conversions to and from epoch microseconds.

The rule applies only at the input boundary. A stored timestamp is never validated against it.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MIN_YEAR = 101
"""Earlier years are defaults, such as Go's zero time and .NET's `DateTime.MinValue`."""
MIN_EPOCH_SECONDS, MAX_EPOCH_SECONDS = 10**8, 10**10
"""A number in this half-open range, 1973 to 2286, is in seconds."""
MIN_AMBIGUOUS_MILLISECONDS, MAX_AMBIGUOUS_MILLISECONDS = -365 * 86_400_000, 365 * 86_400_000
"""A number in this half-open range, 1969 and 1970, is never in milliseconds."""
MIN_EPOCH_MILLISECONDS, MAX_EPOCH_MILLISECONDS = -58_979_923_200_000, 253_370_764_800_000
"""The starts of `MIN_YEAR` and of the year 9999."""

_DEFAULT_NAMES_BY_EPOCH_SECOND = {
    int(datetime.fromisoformat(f"{text}Z").timestamp()): name
    for text, name in (
        ("1970-01-01T00:00:00", "the Unix epoch"),
        ("1901-12-13T20:45:52", "the minimum 32-bit Unix time"),
        ("1754-08-30T22:43:41", "the `UnixNano` of Go's zero time"),
        ("1753-01-01T00:00:00", "SQL Server's minimum time"),
        ("1677-09-21T00:12:43", "the minimum 64-bit nanosecond time"),
        ("1601-01-01T00:00:00", "the zero time of Windows"),
        ("1000-01-01T00:00:00", "MySQL's minimum time"),
    )
}
# Go's `time.Time{}.Unix()` and its like, from late in the year -1 to 2 January of the year 1.
_MIN_ZERO_TIME_SECONDS, _MAX_ZERO_TIME_SECONDS = -62_170_070_400, -62_135_510_400
# The result of passing the epoch seconds of 2001 to 2096 to a function that expects milliseconds.
_MIN_MISREAD_SECONDS, _MAX_MISREAD_SECONDS = (
    EPOCH + timedelta(milliseconds=seconds) for seconds in (10**9, 4 * 10**9)
)
_EXPLICIT_OFFSET = timedelta(minutes=1)
"""No time zone has this offset, so a default value is never written with it."""
_CALENDAR_DIGITS_PATTERN = re.compile(
    r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d[0-5]\d[0-5]\d)?"
)
_SQL_TIMESTAMP_PATTERN = re.compile(
    r"(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:\.\d{1,9})?) ?(?:([+-]\d\d(?::?[0-5]\d){0,2})|UTC)",
    re.ASCII,
)
_MAX_NUMBER_LENGTH_IN_MESSAGE = 30


class ImplausibleTimestampError(ValueError):
    """A timestamp is a default value or in an unknown unit. The message has the value and why."""


def to_datetime(microseconds: int) -> datetime:
    return EPOCH + timedelta(microseconds=int(microseconds))


def to_epoch_microseconds(timestamp: datetime) -> int:
    return (timestamp - EPOCH) // timedelta(microseconds=1)


def event_timestamp_to_microseconds(timestamp: datetime | float) -> int:
    """Convert a datetime, or a number of epoch milliseconds, to epoch microseconds."""
    if isinstance(timestamp, datetime):
        return to_epoch_microseconds(timestamp)
    return round(timestamp * 1000)


def normalize_timestamp(timestamp: datetime | float, field_name: str) -> datetime | float:
    """Return a datetime unchanged, and a number in epoch milliseconds.

    Raises `ImplausibleTimestampError`, whose message starts with `field_name`.

    >>> normalize_timestamp(1772366400.5, "since"), normalize_timestamp(1772366400500, "since")
    (1772366400500.0, 1772366400500)
    """
    try:
        if isinstance(timestamp, datetime):
            return validate_datetime(timestamp)
        return timestamp * infer_milliseconds_per_unit(timestamp)
    except ImplausibleTimestampError as error:
        raise ImplausibleTimestampError(f"`{field_name}`: {error}") from None


def infer_milliseconds_per_unit(number: float) -> int:
    """Return 1000 if `number` is in epoch seconds, and 1 if it is in epoch milliseconds.

    Raises `ImplausibleTimestampError` if it is in neither.
    """
    if MIN_EPOCH_SECONDS <= number < MAX_EPOCH_SECONDS:
        return 1000
    text = str(number).removesuffix(".0")[:_MAX_NUMBER_LENGTH_IN_MESSAGE]
    if _CALENDAR_DIGITS_PATTERN.fullmatch(text):
        cause = "looks like the digits of a calendar date"
    elif number == 0:
        cause = "is the default of an unset time"
    elif MIN_AMBIGUOUS_MILLISECONDS <= number < MAX_AMBIGUOUS_MILLISECONDS:
        year = 1969 if number < 0 else 1970
        cause = f"is not a plausible date in seconds, and would be in {year} in milliseconds"
    elif number >= MAX_EPOCH_MILLISECONDS:
        cause = f"is too large, and may be in {'micro' if number < 1e17 else 'nano'}seconds"
    elif not number >= MIN_EPOCH_MILLISECONDS or (
        _MIN_ZERO_TIME_SECONDS <= number < _MAX_ZERO_TIME_SECONDS
    ):
        cause = "is a zero or minimum time, the default of an unset time"
    elif name := _DEFAULT_NAMES_BY_EPOCH_SECOND.get(int(number // 1000)):
        cause = f"is {name}, the default of an unset time"
    else:
        return 1
    raise ImplausibleTimestampError(
        f"{text} {cause}; expected epoch seconds, epoch milliseconds or RFC 3339"
    )


def validate_datetime(timestamp: datetime, *, has_time_of_day: bool = True) -> datetime:
    """Return `timestamp`, or raise `ImplausibleTimestampError` if it is a default value.

    Without `has_time_of_day`, only the year is checked: a file's "1970" is not the Unix epoch.
    """
    if timestamp.year > EPOCH.year:
        return timestamp
    if timestamp.year < MIN_YEAR or timestamp.astimezone(UTC).year < MIN_YEAR:
        cause = "a zero or minimum time, the default of an unset time"
    elif not has_time_of_day:
        return timestamp
    elif timestamp.utcoffset() != _EXPLICIT_OFFSET and (name := _find_default_name(timestamp)):
        cause = f"{name}, the default of an unset time"
    elif _MIN_MISREAD_SECONDS <= timestamp < _MAX_MISREAD_SECONDS and (
        timestamp.second or timestamp.microsecond
    ):
        cause = "probably epoch seconds that the sender converted as milliseconds"
    else:
        return timestamp
    raise ImplausibleTimestampError(f"{timestamp.isoformat()} is {cause}")


def mark_as_explicit(timestamp: datetime) -> datetime:
    """Return the same instant in a form that `validate_datetime` does not take for a default.

    A file's date such as "1970.??.??", or a file without dates, gives such an instant.

    >>> mark_as_explicit(EPOCH).isoformat()
    '1970-01-01T00:01:00+00:01'
    """
    if timestamp.year <= EPOCH.year and _find_default_name(timestamp):
        return timestamp.astimezone(timezone(_EXPLICIT_OFFSET))
    return timestamp


def parse_sql_timestamp(text: str) -> datetime | None:
    """Parse a timestamp with an offset as SQL databases print it. Return None for other text.

    >>> parse_sql_timestamp("2026-03-01 13:00:00.5+01").isoformat()
    '2026-03-01T13:00:00.500000+01:00'
    """
    if match := _SQL_TIMESTAMP_PATTERN.fullmatch(text):
        with suppress(ValueError):
            return datetime.fromisoformat(match[1] + (match[2] or "Z"))
    return None


def _find_default_name(timestamp: datetime) -> str | None:
    return _DEFAULT_NAMES_BY_EPOCH_SECOND.get((timestamp - EPOCH) // timedelta(seconds=1))
