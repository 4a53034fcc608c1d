"""Decoding of events that the strict decoders reject, but whose meaning is unambiguous.

msgspec's non-strict mode is not used: it reads every number as epoch seconds, and the string "null"
as None, which would remove the lower bound of a `ban`.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import inspect

from stream_rater.events.timestamps import (
    ImplausibleTimestampError,
    normalize_timestamp,
    parse_sql_timestamp,
)

MAX_NORMALIZED_BYTES = 1 << 20
"""A larger record must be canonical, because normalization keeps several copies in memory."""
MAX_NEAR_MISS_LENGTH = 64
MAX_SPELLING_HINTS = 5
_NUMBER_PATTERN = re.compile(r"[+-]?\d{1,30}(\.\d{1,30})?([eE][+-]?\d{1,2})?", re.ASCII)

type _Normalizer = Callable[[Any], Any]

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def decode_leniently[Event](
    value: bytes, decode: Callable[[bytes], Event], event_type: Any
) -> Event:
    """Apply `decode`, the strict decoder of `event_type`, and fall back to `convert_fields`."""
    try:
        return decode(value)
    except msgspec.ValidationError as error:
        if len(value) > MAX_NORMALIZED_BYTES:
            raise
        try:
            fields = _decode_object(value)
        except ValueError, RecursionError:
            raise error from error.__cause__
    event: Event = convert_fields(fields, event_type)
    return event


def convert_fields(fields: dict[str, Any], event_type: Any) -> Any:
    """Normalize `fields`, and convert them to `event_type`, a struct or a union of tagged structs.

    Raises `msgspec.ValidationError`, with the expected spelling of each near miss in `fields`.
    """
    layout = _select_layout(fields, event_type)
    try:
        return msgspec.convert(layout.normalize_fields(fields), event_type)
    except ImplausibleTimestampError as error:
        raise msgspec.ValidationError(str(error)) from None
    except msgspec.ValidationError as error:
        if not (near_misses := layout.find_near_misses(fields)):
            raise
        hints = [format_spelling_hint(*near_miss) for near_miss in near_misses.items()]
        message = "; ".join([str(error), *hints[:MAX_SPELLING_HINTS]])
        raise msgspec.ValidationError(message) from error.__cause__


def find_expected_spelling(name: str, struct_type: type) -> str | None:
    """Return the field of `struct_type` of which the unknown field `name` is a near miss."""
    return _build_layouts(struct_type)[0].find_expected_spelling(name)


def format_spelling_hint(name: str, expected_name: str) -> str:
    return f"the expected spelling of {name!r} is `{expected_name}`"


def parse_timestamp_value(value: Any, field_name: str) -> Any:
    """Convert a number, a number as a string, or SQL's timestamp text. Return others unchanged.

    Raises `ImplausibleTimestampError` for an implausible number.
    """
    value = _parse_number(value)
    if type(value) in (int, float):
        return normalize_timestamp(value, field_name)
    return (isinstance(value, str) and parse_sql_timestamp(value)) or value


class _StructLayout:
    """The field names of one struct type, and how each field's value is normalized."""

    def __init__(self, struct: inspect.StructType) -> None:
        self.tag_field, self.tag = struct.tag_field, struct.tag
        self._normalizers: dict[str, _Normalizer] = {}
        self._unset_values: dict[str, tuple[object, ...]] = {}
        self._row_layouts: dict[str, _StructLayout] = {}
        self._names = {field.encode_name for field in struct.fields}
        self._names.update(filter(None, [struct.tag_field]))
        self._names_by_spelling_key = {_compute_spelling_key(name): name for name in self._names}
        for field in struct.fields:
            name = field.encode_name
            if normalizer := self._build_normalizer(field.type, name):
                self._normalizers[name] = normalizer
            if not field.required:
                self._unset_values[name] = _list_unset_values(field.type)

    def normalize_fields(self, fields: Any) -> Any:
        """Return `fields` without the unset optional ones, and with canonical values."""
        if not isinstance(fields, dict):
            return fields
        return {
            name: self._normalizers[name](value) if name in self._normalizers else value
            for name, value in fields.items()
            if value not in self._unset_values.get(name, ())
        }

    def find_expected_spelling(self, name: str) -> str | None:
        if len(name) > MAX_NEAR_MISS_LENGTH or name in self._names:
            return None
        return self._names_by_spelling_key.get(_compute_spelling_key(name))

    def find_near_misses(self, fields: dict[str, Any]) -> dict[str, str]:
        """Return the expected name by near miss, including those in nested rows."""
        near_misses = {
            name: expected_name
            for name in fields
            if (expected_name := self.find_expected_spelling(name)) and expected_name not in fields
        }
        for name, row_layout in self._row_layouts.items():
            for row in rows if isinstance(rows := fields.get(name), list) else ():
                if isinstance(row, dict):
                    near_misses |= row_layout.find_near_misses(row)
        return near_misses

    def _build_normalizer(self, field_type: inspect.Type, name: str) -> _Normalizer | None:
        """Return the normalizer of a value of `field_type`, or None if it needs none."""
        match [member for member in _list_members(field_type) if member != inspect.NoneType()]:
            case [inspect.DateTimeType(), inspect.FloatType()]:
                return functools.partial(parse_timestamp_value, field_name=name)
            case [inspect.FloatType()]:
                return _parse_number
            case [inspect.IntType()]:
                return _parse_integer
            case [inspect.StructType() as struct]:
                self._row_layouts[name] = _StructLayout(struct)
                return self._row_layouts[name].normalize_fields
            case [inspect.ListType(item_type=item_type)]:
                if normalize_item := self._build_normalizer(item_type, name):
                    return functools.partial(_normalize_list, normalize_item)
            case [inspect.DictType(value_type=value_type)]:
                if normalize_item := self._build_normalizer(value_type, name):
                    return functools.partial(_normalize_dict, normalize_item)
        return None


@functools.cache
def _build_layouts(event_type: Any) -> list[_StructLayout]:
    return [
        _StructLayout(member)
        for member in _list_members(inspect.type_info(event_type))
        if isinstance(member, inspect.StructType)
    ]


def _select_layout(fields: dict[str, Any], event_type: Any) -> _StructLayout:
    """Return the layout that the tag in `fields` selects, or the first if it selects none."""
    layouts = _build_layouts(event_type)
    for layout in layouts:
        if layout.tag_field and fields.get(layout.tag_field) == layout.tag:
            return layout
    return layouts[0]


def _list_members(field_type: inspect.Type) -> Iterable[inspect.Type]:
    """Return the alternatives of a union, or else the type itself, without annotations."""
    match field_type:
        case inspect.Metadata():
            return _list_members(field_type.type)
        case inspect.UnionType():
            return [member for item in field_type.types for member in _list_members(item)]
    return [field_type]


def _list_unset_values(field_type: inspect.Type) -> tuple[object, ...]:
    """Return the values that serializers write for an optional field that is not set."""
    for member in _list_members(field_type):
        if isinstance(member, inspect.ListType):
            return None, []
        if isinstance(member, inspect.LiteralType):
            return None, ""
    return (None,)


def _compute_spelling_key(name: str) -> str:
    """Return what `name` has in common with its near misses.

    >>> {_compute_spelling_key(name) for name in ("prior_ratings", "PriorRatings", "prior-rating")}
    {'priorrating'}
    """
    key = name.lower().replace("_", "").replace("-", "").replace(" ", "")
    return key.removeprefix("is").removesuffix("s")


def _parse_number(value: Any) -> Any:
    if isinstance(value, str) and (match := _NUMBER_PATTERN.fullmatch(value)):
        return float(value) if match.lastindex else int(value)
    return value


def _parse_integer(value: Any) -> Any:
    number = _parse_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _normalize_list(normalize_item: _Normalizer, value: Any) -> Any:
    return list(map(normalize_item, value)) if isinstance(value, list) else value


def _normalize_dict(normalize_item: _Normalizer, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: normalize_item(item) for key, item in value.items() if item is not None}
