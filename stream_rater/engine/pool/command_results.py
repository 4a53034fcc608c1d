"""The result of every command that a pool has received, which makes commands idempotent."""

import hashlib

import msgspec
from msgspec.structs import replace

from stream_rater.columnar.string_array import StringArray
from stream_rater.events.commands import Command, CommandResult
from stream_rater.jit.array_types import StructuredArray

_DIGEST_BYTES = 16


class CommandResults:
    def __init__(self, records_by_id: dict[bytes, bytes] | None = None) -> None:
        self.records_by_id = {} if records_by_id is None else records_by_id
        """A record is the command's digest, followed by its result as JSON."""

    def __contains__(self, command_id: str) -> bool:
        return command_id.encode() in self.records_by_id

    def record_result(self, command: Command, result: CommandResult) -> None:
        record = _compute_digest(command) + msgspec.json.encode(result)
        self.records_by_id[command.command_id.encode()] = record

    def get_duplicate_result(self, command: Command) -> CommandResult | None:
        """Return the recorded result for `command`'s id, marked as a duplicate by `repeated`.

        Returns None if a different command has used that id. Raises `KeyError` if none has.
        """
        record = self.records_by_id[command.command_id.encode()]
        if record[:_DIGEST_BYTES] != _compute_digest(command):
            return None
        original_result = msgspec.json.decode(record[_DIGEST_BYTES:], type=CommandResult)
        return replace(original_result, repeated=True)

    def export_state(self) -> dict[str, StructuredArray]:
        """Return one string column: all command ids, followed by their records."""
        if not self.records_by_id:
            return {}
        strings = [*self.records_by_id, *self.records_by_id.values()]
        return StringArray.from_bytes(strings).to_tables()

    def restore_state(self, tables: dict[str, StructuredArray]) -> None:
        strings = StringArray.from_tables(tables).to_byte_strings()
        id_count = len(strings) // 2
        self.records_by_id = dict(zip(strings[:id_count], strings[id_count:], strict=True))


def _compute_digest(command: Command) -> bytes:
    """Hash `command` without its requester and reason, so that another operator can retry it."""
    encoded_command = msgspec.msgpack.encode(replace(command, asked_by="", why=""))
    return hashlib.sha256(encoded_command).digest()[:_DIGEST_BYTES]
