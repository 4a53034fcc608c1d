"""The voided game ids and the banned players of a pool, whose games are not rated."""

from stream_rater.columnar.key_set import KeySet, KeyTable, has_key
from stream_rater.engine.pool.batch_context import BatchContext, get_participant_indices
from stream_rater.jit.array_types import HashArray, IntArray, StructuredArray
from stream_rater.jit.decorators import kernel


class Exclusions:
    def __init__(self) -> None:
        self.voided_games = KeySet()
        """Hashes of game ids. They are never evicted, because late games and rebuilds need them."""
        self.banned_players = KeySet()
        """Hashes of player ids."""

    def flag_excluded_games(self, context: BatchContext, game_indices: IntArray) -> None:
        """Set `is_excluded` for each voided game, and each `rated` game with a banned player."""
        if self.voided_games or self.banned_players:
            _write_exclusion_flags(
                self.voided_games.table,
                self.banned_players.table,
                context.player_hashes,
                context.game_headers,
                game_indices,
            )

    def export_state(self) -> dict[str, StructuredArray]:
        return {"voided": self.voided_games.sorted_keys, "banned": self.banned_players.sorted_keys}

    def restore_state(self, tables: dict[str, StructuredArray]) -> None:
        self.voided_games = KeySet(tables["voided"])
        self.banned_players = KeySet(tables["banned"])


@kernel
def _write_exclusion_flags(
    voided_games: KeyTable,
    banned_players: KeyTable,
    player_hashes: HashArray,
    game_headers: StructuredArray,
    game_indices: IntArray,
) -> None:
    for game_index in game_indices:
        game_header = game_headers[game_index]
        game_header.is_excluded = has_key(voided_games, game_header.game_id_hash)
        for participant_index in get_participant_indices(game_header):
            if game_header.rated and has_key(banned_players, player_hashes[participant_index]):
                game_header.is_excluded = True
