"""Injects an unexpected exception into the rating or the output of selected games."""

from stream_rater.batches.change_batch import ChangeBatch
from stream_rater.engine.pool.pool import Pool


def fail_games(patch, should_fail=lambda game_id: game_id.startswith("bad")):
    """Make a pool raise, after it has changed its state, if `should_fail` accepts a game's id."""
    rate_games = Pool.rate_games

    def rate_games_and_raise(pool, context, game_indices):
        metrics = rate_games(pool, context, game_indices)
        if any(map(should_fail, context.games.game_ids.take(game_indices).to_strings())):
            raise ZeroDivisionError("injected")
        return metrics

    patch(Pool, "rate_games", rate_games_and_raise)


def fail_change_encoding(patch, should_fail):
    """Make the encoding of a rating change raise if `should_fail` accepts its game's id."""
    encode_json = ChangeBatch.encode_json

    def encode_or_raise(changes, **options):
        game_ids = changes.game_ids.to_strings()
        if any(should_fail(game_ids[index]) for index in changes.rows["cause_index"]):
            raise ZeroDivisionError("injected")
        return encode_json(changes, **options)

    patch(ChangeBatch, "encode_json", encode_or_raise)
