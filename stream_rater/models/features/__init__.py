"""The adaptive model's use of a game's `context`, `attributes`, `parties` and `stats`."""
