"""The settings of pools, with every default resolved, as the ledger stores them.

The field names are the TOML keys. The docstrings are the source of docs/configuration.md.
"""

from typing import Annotated

from msgspec import Meta, field

from stream_rater.models.settings import (
    AdaptiveSettings,
    BaseSettings,
    EloSettings,
    Glicko2Settings,
    GlickoSettings,
    ModelSettings,
    RatingPoints,
    RatingRules,
)

MAX_SHADOWS = 8
STANDARD_MODELS: dict[str, ModelSettings] = {
    "adaptive": AdaptiveSettings(),
    "elo": EloSettings(),
    "glicko": GlickoSettings(),
    "glicko2": Glicko2Settings(),
}

ModelName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,40}\Z")]


class PoolSettings(RatingRules, frozen=True, kw_only=True):
    """The settings of one pool."""

    model: str = "adaptive"
    """The name of the live model, whose ratings are published."""
    shadows: Annotated[tuple[str, ...], Meta(max_length=MAX_SHADOWS)] = ("elo", "glicko")
    """Models that rate the same games, and are only scored. `[]` saves their CPU time and
    memory."""
    models: dict[ModelName, ModelSettings] = field(default_factory=STANDARD_MODELS.copy)
    """Model settings by name. `adaptive`, `elo`, `glicko` and `glicko2` are always defined."""
    provisional_games: Annotated[int, Meta(ge=0, le=1_000_000)] = 10
    """A player with fewer games is provisional."""
    provisional_deviation: RatingPoints = 110.0
    """A player with at least this deviation is provisional."""
    active_days: Annotated[int, Meta(ge=0, le=100_000)] = 30
    """A player with no game in this many days before the pool's latest game leaves the
    leaderboard, and keeps the rating."""
    remembered_games: Annotated[int, Meta(ge=1, le=100_000_000)] = 2_000_000
    """The size of the deduplication window: how many of its newest games the pool can revert, at
    up to 10 participants a game. It recognizes the duplicates of 8 times as many older games."""

    def __post_init__(self) -> None:
        for name in (self.model, *self.shadows):
            if name not in self.models:
                raise ValueError(
                    f"no model is named {name!r}; expected one of {', '.join(self.models)}"
                )

    def get_enabled_models(self) -> dict[str, ModelSettings]:
        """Return the settings of the live model, then of each shadow, by name."""
        return {name: self.models[name] for name in (self.model, *self.shadows)}


class Configuration(BaseSettings, frozen=True, kw_only=True):
    """The contents of a pools file."""

    revision: Annotated[int, Meta(ge=-1, le=2**62)] = 0
    """The highest revision in the ledger is active. A worker without a file has revision 0."""
    max_pools: Annotated[int, Meta(ge=1, le=10_000_000)] = 20_000
    """The maximum number of pools per partition. A game that would exceed it is rejected as
    `too_many_pools`."""
    defaults: PoolSettings = field(default_factory=PoolSettings)
    """The settings that every pool inherits."""
    pools: dict[str, PoolSettings] = field(default_factory=dict)
    """Settings by pool name."""

    def get_pool_settings(self, pool_name: str) -> PoolSettings:
        return self.pools.get(pool_name, self.defaults)
