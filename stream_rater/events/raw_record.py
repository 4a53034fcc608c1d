"""A Kafka record as bytes, and a range of offsets."""

from collections.abc import Sequence
from typing import NamedTuple

from stream_rater.events.rejection import Reason

type Headers = Sequence[tuple[str, bytes | None]]


class RawRecord(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: Headers = ()

    @property
    def size_bytes(self) -> int:
        """The size of the key, value and headers, with 10 bytes of overhead per header."""
        header_bytes = sum(
            10 + len(name.encode()) + len(value or b"") for name, value in self.headers
        )
        return len(self.key or b"") + len(self.value or b"") + header_bytes


class UnreadableRecord(NamedTuple):
    """What a consumer returns in place of a record that exceeds a limit or cannot be parsed.

    It has the attributes of a consumer record with no key and no value, which no decoder accepts.
    """

    offset: int
    timestamp: int
    reason: Reason
    message: str
    prefix: RawRecord = RawRecord(None, None)
    """The start of the original key and value, if they could be read."""
    key: None = None
    value: None = None
    headers: Headers = ()
    timestamp_type: int = 0


class OffsetRange(NamedTuple):
    """The offsets from `start`, inclusive, to `end`, exclusive."""

    start: int
    end: int
