"""Dead letters: rejected records, with headers that give their source position and the reason."""

from typing import Annotated, Any

from msgspec import Meta, Struct, convert, to_builtins

from stream_rater.events.raw_record import RawRecord, UnreadableRecord
from stream_rater.events.rejection import Reason

HEADER_PREFIX = "stream-rater."
MAX_REJECTION_HEADER_BYTES = 4096
"""The bytes of a dead letter that are reserved for the headers of `Refusal`."""


# The class name is public: it names a schema in the AsyncAPI document.
class Refusal(Struct, omit_defaults=True, rename=lambda name: HEADER_PREFIX + name):
    """The headers that are added to a dead letter. Each value is UTF-8 text."""

    topic: str
    partition: int
    offset: Annotated[
        int, Meta(description="With the topic and partition, this identifies duplicates.")
    ]
    reason: Reason
    message: str
    truncated: Annotated[bool, Meta(description="The record was too large, and was truncated.")] = (
        False
    )


def create_dead_letter(original: RawRecord, rejection: Refusal, max_bytes: int) -> RawRecord:
    """Return `original` with the headers of `rejection`, as a record of at most `max_bytes`.

    A record that is too large is truncated and loses its own headers, and `rejection.truncated` is
    set.

    >>> rejection = Refusal("game-finished", 0, 7, Reason.MALFORMED, "not JSON")
    >>> create_dead_letter(RawRecord(None, b"{"), rejection, 100_000).headers[2:4]
    [('stream-rater.offset', b'7'), ('stream-rater.reason', b'malformed')]
    """
    key, value, headers = original
    if original.size_bytes > (max_record_bytes := max_bytes - MAX_REJECTION_HEADER_BYTES):
        # The key may use an eighth of the remaining bytes, and the value the rest.
        key = key and key[: max_record_bytes // 8]
        value = value and value[: max_record_bytes * 7 // 8]
        headers = ()
        rejection.truncated = True
    rejection_headers = [
        (name, b"true" if field_value is True else str(field_value).encode())
        for name, field_value in to_builtins(rejection).items()
    ]
    # A resent record that is rejected again keeps only the headers of its latest rejection.
    other_headers = [header for header in headers if not header[0].startswith(HEADER_PREFIX)]
    return RawRecord(key, value, other_headers + rejection_headers)


def reject_consumer_record(record: Any, rejection: Refusal, max_bytes: int) -> RawRecord:
    """Return the dead letter for a consumer's `record`, as `create_dead_letter` does.

    For an `UnreadableRecord`, its own reason and message replace those in `rejection`.
    """
    if isinstance(record, UnreadableRecord):
        rejection.reason, rejection.message = record.reason, record.message
        rejection.truncated = True
        return create_dead_letter(record.prefix, rejection, max_bytes)
    original = RawRecord(record.key, record.value, record.headers)
    return create_dead_letter(original, rejection, max_bytes)


def parse_dead_letter(dead_letter: RawRecord) -> tuple[RawRecord, Refusal | None]:
    """Return the original record and its rejection, which is None if missing or invalid."""
    rejection_headers = {
        name: value for name, value in dead_letter.headers if name.startswith(HEADER_PREFIX)
    }
    other_headers = [header for header in dead_letter.headers if header[0] not in rejection_headers]
    original = dead_letter._replace(headers=other_headers)
    try:
        fields = {name: (value or b"").decode() for name, value in rejection_headers.items()}
        return original, convert(fields, Refusal, strict=False)
    except ValueError:
        return original, None
