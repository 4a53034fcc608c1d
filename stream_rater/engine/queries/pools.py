"""The queries for the pool list, and for a pool's overview, calibration and past seasons."""

import bisect
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from stream_rater.engine.calibration.windows import (
    collect_learned_parameters,
    describe_learned_features,
)
from stream_rater.engine.pool.pool import Pool
from stream_rater.engine.queries.parameters import (
    NotFoundError,
    PageLimit,
    PageOffset,
    PoolQuery,
    QueryParams,
)
from stream_rater.events.calibration_metric import Advice, Population
from stream_rater.events.calibration_summary import Summary, summarize
from stream_rater.events.commands import Name
from stream_rater.events.learned_features import LearnedFeatures
from stream_rater.events.rating_changed import RATING_DECIMALS
from stream_rater.events.timestamps import to_datetime


class Overview(Struct):
    pool: str
    players: Annotated[int, Meta(description="The number of player ids that were ever rated.")]
    games: Annotated[int, Meta(description="The number of games that were ever rated.")]
    model: str
    shadows: list[str]
    seasons: Annotated[list[str], Meta(description="The past seasons, from oldest to newest.")]


class PoolListQuery(QueryParams, kw_only=True):
    after: Annotated[Name | None, Meta(description="The `next` value of the previous page.")] = None
    limit: PageLimit = 100


class Pools(Struct):
    pools: Annotated[list[Overview], Meta(description="Sorted by name.")]
    next: Annotated[str | None, Meta(description="Null on the last page.")]


class Calibration(Struct):
    pool: str
    live: str
    recent: Annotated[Summary, Meta(description="The last 10,000 to 20,000 games.")]
    total: Annotated[Summary, Meta(description="All games since the list of models last changed.")]
    # The statistics of the pool's players, each model's learned parameters, and the recommended
    # K factors (Elo's step size).
    population: Population
    learned: dict[str, dict[str, float]]
    advice: Advice | None
    draw_parameter: Annotated[
        float, Meta(description="The learned v in draw = v * sqrt(win * loss).")
    ]
    features: Annotated[
        LearnedFeatures | None,
        Meta(description="Null unless a model has learned from the games' optional inputs."),
    ]


class SeasonQuery(PoolQuery, kw_only=True):
    season: Name
    limit: PageLimit = 50
    offset: PageOffset = 0


class FinalStanding(Struct):
    rank: int
    player: str
    rating: float
    deviation: float
    games: int


class Season(Struct):
    pool: str
    season: str
    ended_at: datetime
    total: int
    offset: int
    players: list[FinalStanding]


def query_pool_overview(pool: Pool, query: PoolQuery) -> Overview:
    live_model_name, *shadow_names = pool.models
    windows = pool.calibration_windows
    return Overview(
        pool=pool.name,
        players=pool.player_index.string_count,
        games=windows.closed_game_count + windows.open_game_count,
        model=live_model_name,
        shadows=shadow_names,
        seasons=list(pool.season_archive),
    )


def list_pools(pools: Iterable[Pool], query: PoolListQuery) -> Pools:
    """Return the page of `pools`, in name order, that starts after `query.after`."""
    remaining_pools = sorted(
        (pool for pool in pools if pool.name > (query.after or "")), key=lambda pool: pool.name
    )
    page = [
        query_pool_overview(pool, PoolQuery(pool=pool.name))
        for pool in remaining_pools[: query.limit]
    ]
    return Pools(page, page[-1].pool if len(remaining_pools) > query.limit else None)


def merge_pool_pages(pages: list[Pools], limit: int) -> Pools:
    """Merge each worker's response to the same query into one page of at most `limit` pools."""
    overviews = sorted(
        (overview for page in pages for overview in page.pools), key=lambda overview: overview.pool
    )
    has_next_page = len(overviews) > limit or any(page.next for page in pages)
    merged_page = overviews[:limit]
    return Pools(merged_page, merged_page[-1].pool if has_next_page else None)


def query_calibration(pool: Pool, query: PoolQuery) -> Calibration:
    windows, learned_parameters = pool.calibration_windows, collect_learned_parameters(pool.models)
    return Calibration(
        pool=pool.name,
        live=pool.live_model_name,
        recent=summarize([windows.get_recent_sums()]),
        total=summarize([windows.get_total_sums()]),
        population=windows.get_population(pool.players, pool.settings.initial_rating),
        learned=learned_parameters,
        advice=windows.get_k_factor_advice(learned_parameters),
        draw_parameter=windows.draw_parameter,
        features=describe_learned_features(pool.models, pool.player_index),
    )


def query_season(pool: Pool, query: SeasonQuery) -> Season:
    """Return a page of final standings. Raises `NotFoundError` if the season is not archived."""
    if query.season not in pool.season_archive:
        raise NotFoundError(f"pool {pool.name!r} has no past season {query.season!r}")
    ended_at, standings = pool.season_archive[query.season]
    page = standings[query.offset : query.offset + query.limit]
    ratings = _round_points(page["rating"]).tolist()
    ascending_ratings, total = standings["rating"][::-1], len(standings)
    # A rank is 1 plus the number of higher rounded ratings, so equal ratings share a rank.
    ranks_by_rating = {
        rating: total - bisect.bisect_right(ascending_ratings, rating, key=_round_points) + 1
        for rating in set(ratings)
    }
    player_ids = pool.player_index.strings.take(page["row"].astype(np.int64)).to_strings()
    deviations, game_counts = _round_points(page["deviation"]).tolist(), page["games"].tolist()
    ranks = [ranks_by_rating[rating] for rating in ratings]
    players = list(
        map(FinalStanding, ranks, player_ids, ratings, deviations, game_counts, strict=True)
    )
    return Season(pool.name, query.season, to_datetime(ended_at), total, query.offset, players)


def _round_points(points: Any) -> Any:
    """Round a NumPy array or scalar to the precision of a published rating."""
    return points.round(RATING_DECIMALS)
