"""Decoding of input records: plain JSON, CloudEvents, or JSON in a Schema Registry frame."""

import codecs
import re
from collections.abc import Callable, Sequence

import msgspec

from stream_rater.events.game_finished import MAX_RECORD_BYTES, GameTooLargeError
from stream_rater.events.rejection import Reason, Rejection

# The size of a Schema Registry header, by its magic byte. The header is the magic byte, followed
# by a 4-byte schema id or a 16-byte schema GUID.
FRAME_HEADER_BYTES = {0: 1 + 4, 1: 1 + 16}
MAX_REJECTION_MESSAGE_LENGTH = 500
DECODE_ERRORS = (ValueError, TypeError, RecursionError)
_FORMAT_NAMES_BY_PREFIX = {
    b"Obj\x01": "an Avro container file",
    b"\xc3\x01": "Avro in its single-object encoding",
    b"\x1f\x8b": "gzip data",
    codecs.BOM_UTF16_LE: "UTF-16 text",
    codecs.BOM_UTF16_BE: "UTF-16 text",
    b'{\x00"\x00': "UTF-16 text",
    b'\x00{\x00"': "UTF-16 text",
}
_JSON_OBJECT_START_PATTERN = re.compile(rb'\s*\{\s*"')
_CONTROL_BYTE_PATTERN = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class _CloudEvent(msgspec.Struct):
    """A CloudEvent in structured mode. Binary mode has no envelope in the record value."""

    specversion: str | None = None
    data: msgspec.Raw = msgspec.Raw()
    data_base64: bytes = b""


_decode_cloud_event = msgspec.json.Decoder(_CloudEvent).decode


def decode_events[Event](
    values: Sequence[bytes | None],
    decode: Callable[[bytes], Event],
    fallback_decode: Callable[[bytes], Event] | None = None,
) -> tuple[list[Event], list[Rejection]]:
    """Apply `decode` to `values`, and return the events in order and a rejection per failure.

    If `decode` fails on a value that has an envelope or a BOM, it is retried on the payload. If it
    fails on the payload, `fallback_decode` decides.
    """
    events: list[Event] = []
    rejections: list[Rejection] = []
    for value in values:
        if value is None:
            failure = Reason.MALFORMED, "the record has no value"
        elif len(value) > MAX_RECORD_BYTES:
            failure = Reason.TOO_LARGE, f"the record has more than {MAX_RECORD_BYTES} bytes"
        else:
            payload = value
            try:
                try:
                    try:
                        events.append(decode(value))
                    except DECODE_ERRORS:
                        if (payload := strip_envelope(value)) == value:
                            raise
                        events.append(decode(payload))
                    continue
                except DECODE_ERRORS as error:
                    if not fallback_decode or isinstance(error.__cause__, GameTooLargeError):
                        raise
                # Outside the handler, because the error may reference a large decoded event.
                events.append(fallback_decode(payload))
                continue
            except DECODE_ERRORS as error:
                failure = _describe_failure(error, value, payload)
        rejections.append(Rejection(len(events) + len(rejections), *failure))
    return events, rejections


def strip_envelope(value: bytes) -> bytes:
    """Return the payload of `value`. Raises one of `DECODE_ERRORS` for an invalid CloudEvent."""
    if value and value[0] in FRAME_HEADER_BYTES:
        value = value[FRAME_HEADER_BYTES[value[0]] :]
    value = value.removeprefix(codecs.BOM_UTF8)  # .NET writes a BOM by default.
    if b'"specversion"' in value and (envelope := _decode_cloud_event(value)).specversion:
        return envelope.data_base64 or bytes(envelope.data) or value
    return value


def _describe_failure(error: Exception, value: bytes, payload: bytes) -> tuple[Reason, str]:
    if format_name := _detect_binary_format(value, payload):
        return Reason.MALFORMED, f"the value is {format_name}; expected JSON in UTF-8"
    message = str(error)[:MAX_REJECTION_MESSAGE_LENGTH]
    if not isinstance(error, msgspec.ValidationError):
        return Reason.MALFORMED, message
    is_too_large = isinstance(error.__cause__, GameTooLargeError)
    return Reason.TOO_LARGE if is_too_large else Reason.INVALID, message


def _detect_binary_format(value: bytes, payload: bytes) -> str | None:
    """Describe the format of `value`, or return None if its `payload` is text.

    Avro and Protobuf messages have no signature, so they cannot be told apart.
    """
    if _JSON_OBJECT_START_PATTERN.match(payload):
        return None
    for prefix, format_name in _FORMAT_NAMES_BY_PREFIX.items():
        if value.startswith(prefix):
            return format_name
    if not _CONTROL_BYTE_PATTERN.search(payload):
        return None
    if value[0] in FRAME_HEADER_BYTES:
        return "binary data, probably Avro or Protobuf in a Schema Registry frame"
    return "binary data, such as Avro or Protobuf"
