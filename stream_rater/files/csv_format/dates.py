"""Parses the date and time formats found in CSV files. An ambiguous date is an error."""

import functools
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from dateutil import parser

from stream_rater.errors import UserError
from stream_rater.events.timestamps import (
    EPOCH,
    ImplausibleTimestampError,
    infer_milliseconds_per_unit,
    validate_datetime,
)
from stream_rater.files.options import DateOrder
from stream_rater.files.row_errors import InvalidRowError

MAX_DATE_LENGTH = 80
SPREADSHEET_EPOCH = datetime(1899, 12, 30)  # noqa: DTZ001 - serial day numbers are in local time
_DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
# Matches a date such as 13/02/2024. Groups 1, 3 and 4 are its numbers, and 2 is the separator.
_NUMERIC_DATE_PATTERN = re.compile(
    r"(?<![\d:./-])(\d{1,4}) ?([-/.]) ?(\d{1,2}) ?\2 ?(\d{1,4})(?![\d:])\.?T?", re.ASCII
)
_NUMBER_PATTERN = re.compile(r"(-?\d+)([.,]\d+)?", re.ASCII)
_YYYYMMDDHHMM_PATTERN = re.compile(r"(19|20)\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d")
_UTC_OFFSET_PREFIX_PATTERN = re.compile(r"(?:GMT|UTC) ?(?=[+-]\d)")
# dateutil fills the missing parts of a date from a default. These two differ in every part,
# so an incomplete date parses differently with each.
_DEFAULT_DATES = datetime(2000, 1, 1), datetime(2004, 3, 2)  # noqa: DTZ001


class _InvalidDateError(ValueError):
    """A parse error whose message, unlike those of the libraries, is shown to the user."""


class DateParser:
    """Parses the cells of one date column.

    >>> date_parser = DateParser(read_column=lambda: ["01/02/2024", "13/02/2024"])
    >>> date_parser.parse_timestamp("01/02/2024 7:30 PM").isoformat()
    '2024-02-01T19:30:00+00:00'
    """

    def __init__(
        self,
        date_order: DateOrder | None = None,
        timezone_name: str = "UTC",
        read_column: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        """Create a parser for the column whose cells `read_column` returns.

        `read_column` is called at most once, and only if the date order has to be inferred.
        """
        self._timezone = _load_timezone(timezone_name)
        self._get_date_orders = functools.cache(
            lambda: [date_order] if date_order else _infer_date_orders(read_column())
        )
        self.parse_timestamp = functools.lru_cache(maxsize=4096)(self._parse_timestamp_uncached)

    def _parse_timestamp_uncached(self, text: str, time_of_day: str = "") -> datetime:
        """Return `text` as a UTC timestamp, at `time_of_day` if given and `text` has no colon.

        Raises `InvalidRowError` for an invalid date, and `UserError` for an ambiguous date order.
        """
        try:
            if time_of_day and ":" not in text:
                text = f"{self._parse_datetime(text).date()} {time_of_day}"
            timestamp = self._parse_datetime(text)
            if not timestamp.tzinfo:
                timestamp = timestamp.replace(tzinfo=self._timezone)
            return validate_datetime(timestamp, has_time_of_day=":" in text).astimezone(UTC)
        except (ValueError, ArithmeticError) as error:
            has_cause = isinstance(error, _InvalidDateError | ImplausibleTimestampError)
            detail = f": {error}" if has_cause else ""
            raise InvalidRowError(
                f"cannot read {text[:MAX_DATE_LENGTH]!r} as a date{detail}"
            ) from None

    def _parse_datetime(self, text: str) -> datetime:
        if len(text) > MAX_DATE_LENGTH:
            raise _InvalidDateError(f"the value is longer than {MAX_DATE_LENGTH} characters")
        if match := _NUMBER_PATTERN.fullmatch(text):
            return _convert_number_to_datetime(match[1], float(text.replace(",", ".")))
        with suppress(ValueError):
            return datetime.fromisoformat(text)
        if match := _NUMERIC_DATE_PATTERN.search(text):
            resolved_date = self._resolve_numeric_date(match)
            text = f"{text[: match.start()]} {resolved_date} {text[match.end() :]}"
        # dateutil follows POSIX, where GMT+2 is two hours behind UTC, so remove the prefix.
        # Also remove a trailing time zone name in parentheses, which JavaScript writes.
        text = _UTC_OFFSET_PREFIX_PATTERN.sub("", text.partition(" (")[0])
        first_result, second_result = (
            parser.parse(text, default=default, tzinfos=_resolve_utc_offset)
            for default in _DEFAULT_DATES
        )
        if first_result != second_result:
            raise _InvalidDateError("the year, the month or the day is missing")
        return first_result

    def _resolve_numeric_date(self, match: re.Match[str]) -> date:
        """Return the only interpretation of `match` that agrees with the column's date order."""
        date_by_order = _interpret_numeric_date(match)
        if not date_by_order:
            raise _InvalidDateError("the day or the month is out of range")
        # A date that starts with a four-digit year does not depend on the column's order.
        if len(match[1]) <= 2:
            orders = self._get_date_orders()
            date_by_order = {
                order: date_by_order[order] for order in orders if order in date_by_order
            }
            if not date_by_order:
                raise _InvalidDateError(f"the file's dates are in the order {' or '.join(orders)}")
        if len(set(date_by_order.values())) > 1:
            choices = " or ".join(
                f"{candidate} (--date-order {order})" for order, candidate in date_by_order.items()
            )
            raise UserError(f"the date {match[0]!r} could be {choices}")
        return next(iter(date_by_order.values()))


def _infer_date_orders(cells: Iterable[str]) -> list[DateOrder]:
    """Return the date orders that are consistent with `cells`, stopping once only one remains."""
    orders: list[DateOrder] = list(_DATE_ORDERS)
    for match in map(_NUMERIC_DATE_PATTERN.search, cells):
        if match and len(match[1]) <= 2:
            # A leading two-digit year was not in use before 2000, so 31/05/22 is not in 1931.
            plausible_orders = [
                order
                for order, candidate in _interpret_numeric_date(match).items()
                if order != "ymd" or candidate.year >= 2000
            ]
            orders = [order for order in orders if order in plausible_orders] or orders
            if len(orders) == 1:
                break
    return orders


def _interpret_numeric_date(match: re.Match[str]) -> dict[DateOrder, date]:
    """Return the date that the three numbers in `match` form in each order that is valid.

    A two-digit year is the latest matching year that is not in the future.
    """
    date_by_order, current_year = {}, datetime.now(UTC).year
    for order in _DATE_ORDERS:
        parts = dict(zip(order, match.group(1, 3, 4), strict=True))
        year = int(parts["y"])
        if len(parts["y"]) == 2:
            year = current_year - (current_year - year) % 100
        if len(parts["y"]) in (2, 4) and len(parts["d"]) <= 2 and len(parts["m"]) <= 2:
            with suppress(ValueError):
                date_by_order[order] = date(year, int(parts["m"]), int(parts["d"]))
    return date_by_order


def _convert_number_to_datetime(integer_digits: str, number: float) -> datetime:
    """Convert `number`, whose format is inferred from the length of `integer_digits`."""
    match len(integer_digits):
        case 4 if number > 0 and number.is_integer():
            return datetime(int(integer_digits), 1, 1)  # noqa: DTZ001
        case 5 if number > 0:
            return SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
        case 8 if number > 0:
            return datetime.fromisoformat(integer_digits)
        case 9 | 10 if number < 0:  # Unlike an event's, this number is never in milliseconds.
            return EPOCH + timedelta(seconds=number)
        case 12 if _YYYYMMDDHHMM_PATTERN.fullmatch(integer_digits):
            raise _InvalidDateError(
                "the value could be YYYYMMDDhhmm or epoch milliseconds; write it as ISO 8601"
            )
        case 14 if number > 0:
            return datetime.fromisoformat(f"{integer_digits[:8]}T{integer_digits[8:]}")
    return EPOCH + number * timedelta(milliseconds=infer_milliseconds_per_unit(number))


def _resolve_utc_offset(abbreviation: str | None, offset_seconds: int | None) -> tzinfo | None:
    """Implement dateutil's `tzinfos` callback, rejecting an abbreviation that has no offset."""
    if offset_seconds is None and abbreviation:
        raise _InvalidDateError(
            f"the time zone {abbreviation} is ambiguous; remove it and pass --timezone"
        )
    return None if offset_seconds is None else timezone(timedelta(seconds=offset_seconds))


def _load_timezone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise UserError(
            f"--timezone: unknown time zone {name!r}; expected an IANA name such as Europe/Oslo"
        ) from error
