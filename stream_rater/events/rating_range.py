"""The range of a rating in a new game or command.

It is checked at ingestion and not by the event types, which also decode the ledger: a stored
rating can have a magnitude of up to `game_finished.MAX_RATING`.
"""

from typing import Annotated

from msgspec import Meta

MAX_INPUT_RATING = 100_000
"""Over twice the top of the widest ladders: Counter-Strike 2's Premier rating reaches 40,000."""

InputRating = Annotated[
    float, Meta(extra_json_schema={"minimum": -MAX_INPUT_RATING, "maximum": MAX_INPUT_RATING})
]


def format_range_error(field_name: str, rating: float, player_id: str | int | None = None) -> str:
    """Return the message that rejects `rating`.

    >>> format_range_error("rating", 1.5e6, "ana")
    "`rating` is 1,500,000 for player 'ana'; expected -100,000 to 100,000"
    """
    player = "" if player_id is None else f" for player {player_id!r}"
    return (
        f"`{field_name}` is {rating:,.15g}{player}; "
        f"expected {-MAX_INPUT_RATING:,} to {MAX_INPUT_RATING:,}"
    )
