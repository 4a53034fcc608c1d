"""An accepted game is encoded as valid input, so that its dead letter can be resent."""

import pytest

from stream_rater.batches.game_decoder import decode_games
from stream_rater.batches.game_encoder import encode_games
from tests.support.event_factories import make_batch, make_duel
from tests.support.invalid_records import encode_event


@pytest.mark.parametrize(
    ("finished_at", "expected_message"),
    [
        ("0101-01-01T00:00:00+23:59", "a zero or minimum time"),
        ("1970-01-20T16:13:20+00:01", "probably epoch seconds"),
    ],
)
def test_timestamp_that_is_invalid_in_utc_is_rejected_with_offset(finished_at, expected_message):
    _, (rejection,) = decode_games([encode_event(make_duel(finished_at=finished_at))])
    assert expected_message in rejection.message


def test_game_in_first_second_of_1970_keeps_its_timestamp_after_encoding():
    games = make_batch([make_duel(finished_at="1970-01-01T00:01:00.5+00:01")])
    decoded_games, _ = decode_games(encode_games(games).to_byte_strings())
    assert decoded_games.game_attributes["finished_at"].tolist() == [500_000]
