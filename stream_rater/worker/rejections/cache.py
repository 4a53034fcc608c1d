"""The latest rejection of each recently rejected game, in bounded memory."""

import hashlib
from collections import OrderedDict

from stream_rater.engine.queries.games import GameRejection
from stream_rater.events.rejection import Reason

MAX_CACHED_REJECTIONS = 50_000
MAX_CACHED_MESSAGE_BYTES = 500


class RejectionCache:
    """Maps a pool and a game id to a rejection, and evicts the least recently added one."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, tuple[int, Reason, bytes]] = OrderedDict()
        """The timestamp, the reason and the UTF-8 message, by the digest of the pool and the id."""

    def add_rejection(
        self, pool: str, game_id: str, rejection: GameRejection, timestamp_ms: int
    ) -> None:
        """Store `rejection`, unless the game has one that is newer than `timestamp_ms`."""
        key = _compute_key(pool, game_id)
        if (entry := self._entries.get(key)) and entry[0] > timestamp_ms:
            return
        message = rejection.message.encode()[:MAX_CACHED_MESSAGE_BYTES]
        self._entries[key] = timestamp_ms, rejection.reason, message
        self._entries.move_to_end(key)
        if len(self._entries) > MAX_CACHED_REJECTIONS:
            self._entries.popitem(last=False)

    def get_rejection(self, pool: str, game_id: str) -> GameRejection | None:
        if not (entry := self._entries.get(_compute_key(pool, game_id))):
            return None
        _, reason, message = entry
        # The truncation may have split the last character.
        return GameRejection(reason, message.decode(errors="ignore"))


def _compute_key(pool: str, game_id: str) -> bytes:
    """Return a 16-byte digest, because the two ids may have 2 KiB."""
    ids = f"{len(pool)}:{pool}{game_id}".encode(errors="surrogatepass")
    return hashlib.blake2b(ids, digest_size=16).digest()
