"""The rating loop of a pool with features: that of `rate_team_games`, with further steps.

The skill uses stats, but the published rating follows a second estimate, from the results of the
player's side alone. Players can manipulate their stats, so stats must not earn points.

Each skill has a gradient with respect to the feature parameters, through all earlier games. It
gives the gradient of a forecast, and it corrects the skill when those parameters change.
"""

import math

from stream_rater.batches.game_batch import get_participant_range
from stream_rater.batches.game_features import MAX_FEATURE_PLAYERS
from stream_rater.columnar.hash_index import MAX_LOAD_FACTOR
from stream_rater.jit.array_types import FloatArray, IntArray, StructuredArray, StructuredRow
from stream_rater.jit.decorators import inline_before_typing, kernel, shared_function
from stream_rater.jit.dual_numbers import (
    add_to_cell,
    compute_inverse_sqrt,
    create_constant,
    read_cell,
    write_cell,
)
from stream_rater.jit.intrinsics import prefetch_row
from stream_rater.models.adaptive.algorithm import MAX_SKILL_DIFFERENCE, AdaptiveAlgorithm
from stream_rater.models.adaptive.scale_anchor import shift_skill_mean
from stream_rater.models.features.effects import add_effects, update_attribute_effects
from stream_rater.models.features.game_state import CurrentGame, FeatureInput
from stream_rater.models.features.gradient_arrays import (
    add_scaled,
    combine_arrays,
    fill_zeros,
    sum_products,
)
from stream_rater.models.features.parameters import (
    add_forecast_error,
    apply_step,
)
from stream_rater.models.features.player_update import (
    SideEvidence,
    remove_mean_gain,
    update_participant,
)
from stream_rater.models.features.stat_evidence import (
    PLAYER_INFORMATION_INDEX,
    SIDE_INFORMATION_INDEX,
    add_own_stat_gradients,
    add_side_evidence,
    subtract_other_rows,
    sum_performances,
)
from stream_rater.models.features.tables import MAX_KEYS, FeatureTables, TermKind, Workspace
from stream_rater.models.features.vocabulary import MAX_TERMS_PER_GAME
from stream_rater.models.features.z_scores import standardize_stats
from stream_rater.models.kernels.model_input import ModelInput
from stream_rater.models.kernels.participant_update import ModelTables, prefetch_game
from stream_rater.models.kernels.rate_team_games import (
    compare_teams,
    compute_comparison_weight,
    compute_team_evidence,
    get_player_weight,
    prepare_teams,
)

MIN_STAT_SHARE = 0.8
"""The stats of a player with a smaller share are ignored, since they cover too little time."""


@kernel
def rate_games_with_features(
    algorithm: AdaptiveAlgorithm,
    model_tables: ModelTables,
    teams: StructuredArray,
    model_input: ModelInput,
    game_indices: IntArray,
    updates: StructuredArray,
    forecasts: FloatArray,
    tables: FeatureTables,
    workspace: Workspace,
    features: FeatureInput,
    is_preview: bool,
) -> int:
    """Rate a prefix of `game_indices`, and return its length.

    Stops at a game with more than `MAX_FEATURE_PLAYERS`, or for which `tables` must grow.
    """
    totals, pool = tables.totals[0], algorithm.pool_state[0]
    for rated_count, game_index in enumerate(game_indices):
        participants = get_participant_range(
            model_input.side_offsets, model_input.participant_offsets, game_index
        )
        if len(participants) > MAX_FEATURE_PLAYERS or not (
            is_preview or _has_capacity(tables, len(participants))
        ):
            return rated_count
        for index in prefetch_game(model_input, game_indices, rated_count, updates):
            player_row = model_input.participant_states[index].player_row
            prefetch_row(model_tables.player_states, player_row)
            prefetch_row(tables.players, player_row)
            prefetch_row(tables.skill_gradients[player_row], 0)
        prepare_teams(algorithm, model_tables, teams, model_input, game_index)
        first_side = model_input.side_offsets[game_index]
        has_features = len(features.offsets) > 0
        game = CurrentGame(
            totals.games,
            pool.date,
            features.offsets[game_index] if has_features else 0,
            features.offsets[game_index + 1] if has_features else 0,
            len(participants),
            model_input.side_offsets[game_index + 1] - first_side,
            totals.terms_by_kind[TermKind.KEY.value],
            totals.parameters,
            totals.terms + MAX_TERMS_PER_GAME,
            tables.parameters[PLAYER_INFORMATION_INDEX].mean,
            is_preview,
        )
        # 1. Forecast the game. Neither its stats nor its result have been read.
        _load_participants(
            pool, model_tables, teams, model_input, first_side, tables, workspace, game
        )
        add_effects(tables, workspace, features, game, teams)
        compare_teams(algorithm, teams, model_input, game_index, forecasts)
        # 2. Update the players and their offsets, from the result and the stats.
        stat_count = 0 if is_preview else standardize_stats(tables, workspace, features, game)
        sum_performances(tables, workspace, game, model_tables.player_states, stat_count)
        _update_sides(
            algorithm,
            model_tables,
            teams,
            model_input,
            first_side,
            updates,
            tables,
            workspace,
            game,
        )
        add_own_stat_gradients(tables, workspace, stat_count)
        algorithm.finish_game()
        # 3. Learn what all players share.
        if not is_preview:
            update_attribute_effects(tables, workspace, game, pool.learning_weight)
            _learn_parameters(pool, teams, tables, workspace, game)
            totals.games += 1
    return len(game_indices)


@inline_before_typing
def _has_capacity(tables: FeatureTables, participant_count: int) -> bool:
    totals = tables.totals[0]
    term_count = totals.terms + MAX_TERMS_PER_GAME
    offset_count = totals.offsets + participant_count * MAX_KEYS
    return bool(
        totals.parameters <= len(tables.covariance_reduction)
        and term_count <= len(tables.terms)
        and term_count < MAX_LOAD_FACTOR * len(tables.term_slots)
        and offset_count <= len(tables.offsets)
        and offset_count < MAX_LOAD_FACTOR * len(tables.offset_slots)
    )


@shared_function
def _load_participants(
    pool: StructuredRow,
    model_tables: ModelTables,
    teams: StructuredArray,
    model_input: ModelInput,
    first_side: int,
    tables: FeatureTables,
    workspace: Workspace,
    game: CurrentGame,
) -> None:
    """Initialize `workspace`, and correct the players' skills to the current parameters."""
    participant_offsets, count = model_input.participant_offsets, game.parameter_count
    for index in range(count):
        workspace.parameter_means[index] = tables.parameters[index].mean
    for side_index in range(game.side_count):
        side, team = workspace.sides[side_index], teams[side_index]
        side.stat_player_count = 0
        side.mean_gain = side.variance_reduction = 0.0
        write_cell(side.mean_skill, 0.0)
        fill_zeros(workspace.side_skill_gradients[side_index], count)
        fill_zeros(workspace.side_performance_gradients[side_index], count)
        fill_zeros(workspace.teammate_gradients[side_index], count)
        for index in range(
            participant_offsets[first_side + side_index],
            participant_offsets[first_side + side_index + 1],
        ):
            state, share = (
                model_input.participant_states[index],
                model_input.participants[index].share,
            )
            participant = workspace.participants[index - participant_offsets[first_side]]
            participant.player_row, participant.side = state.player_row, side_index
            participant.weight = weight = get_player_weight(team, share)
            participant.is_fixed, participant.has_stats = state.is_fixed, False
            participant.can_have_stats = not state.is_fixed and share >= MIN_STAT_SHARE
            participant.offset = participant.offset_variance = 0.0
            participant.performance = participant.stat_gain = 0.0
            for ordinal in range(game.key_count):
                participant.values[ordinal].term_row = -1
            if state.is_fixed:
                continue
            player, gradient = (
                tables.players[state.player_row],
                tables.skill_gradients[state.player_row],
            )
            if state.is_new or not player.key:
                _initialize_player(tables, player, gradient, game)
            linear_term = sum_products(workspace.parameter_means, gradient, count)
            correction = linear_term - player.linearization_point
            shift_skill_mean(
                pool.anchor,
                model_tables.player_states[state.player_row],
                create_constant(correction),
            )
            player.mean_gain += correction
            add_to_cell(team.mean, correction * weight)
            add_scaled(workspace.side_skill_gradients[side_index], gradient, weight, count)
            side.mean_gain += player.mean_gain * weight
            side.variance_reduction += player.variance_reduction * weight * weight


@inline_before_typing
def _initialize_player(
    tables: FeatureTables, player: StructuredRow, gradient: StructuredArray, game: CurrentGame
) -> None:
    fill_zeros(gradient, len(gradient))
    for index in range(len(player.variance_gradient)):
        player.variance_gradient[index] = 0.0
    player.linearization_point = player.mean_gain = player.variance_reduction = 0.0
    player.key, player.game_count = 0, 0.0
    if not game.is_preview:
        tables.totals[0].player_keys += 1
        player.key = tables.totals[0].player_keys


@shared_function
def _update_sides(
    algorithm: AdaptiveAlgorithm,
    model_tables: ModelTables,
    teams: StructuredArray,
    model_input: ModelInput,
    first_side: int,
    updates: StructuredArray,
    tables: FeatureTables,
    workspace: Workspace,
    game: CurrentGame,
) -> None:
    """Compare each side with the mean of the others, and update its participants."""
    subtract_other_rows(workspace.side_skill_gradients, workspace.vectors[0], game)
    subtract_other_rows(workspace.side_performance_gradients, workspace.vectors[0], game)
    total_skill, total_variance = create_constant(0.0), create_constant(0.0)
    total_performance, all_have_stats = 0.0, True
    for index in range(game.side_count):
        total_skill = total_skill + read_cell(teams[index].mean)
        total_variance = total_variance + read_cell(teams[index].variance)
        total_performance += workspace.sides[index].side_performance
        all_have_stats &= workspace.sides[index].stat_player_count > 0
    fraction, participant_offsets = 1 / (game.side_count - 1), model_input.participant_offsets
    for index in range(game.side_count):
        team, side = teams[index], workspace.sides[index]
        skill, variance = read_cell(team.mean), read_cell(team.variance)
        other_variance = (total_variance - variance) * fraction
        attenuation = compute_inverse_sqrt(1.0 + (variance + other_variance) * (math.pi / 8))
        skill_difference = skill - (total_skill - skill) * fraction
        side.attenuation, side.skill_difference = attenuation.value, skill_difference.value
        evidence = result_evidence = compute_team_evidence(team)
        performance_slope = gradient_slope = information_slope = 0.0
        if all_have_stats:
            performance = side.side_performance
            evidence, performance_slope, gradient_slope, information_slope = add_side_evidence(
                tables,
                result_evidence,
                (performance - (total_performance - performance) * fraction, skill_difference),
                other_variance * fraction,
                attenuation,
            )
        gradient = workspace.side_performance_gradients[index]
        skill_gradient, information = (
            workspace.side_skill_gradients[index],
            evidence.information.value,
        )
        combine_arrays(
            gradient, performance_slope, skill_gradient, -information, game.parameter_count
        )
        gradient[SIDE_INFORMATION_INDEX] += gradient_slope
        damping = 1 / (1 + information * variance.value)
        side.constant_gradient = evidence.gradient.value * damping
        side.constant_information = information * damping
        result_gradient, result_information = remove_mean_gain(result_evidence, side)
        side_evidence = SideEvidence(
            evidence,
            gradient,
            result_gradient,
            result_information,
            information_slope,
        )
        for participant_index in range(
            participant_offsets[first_side + index], participant_offsets[first_side + index + 1]
        ):
            update_participant(
                algorithm,
                model_tables,
                team,
                model_input.participants[participant_index].share,
                updates[participant_index],
                tables,
                workspace,
                game,
                workspace.participants[participant_index - participant_offsets[first_side]],
                side_evidence,
            )


@shared_function
def _learn_parameters(
    pool: StructuredRow,
    teams: StructuredArray,
    tables: FeatureTables,
    workspace: Workspace,
    game: CurrentGame,
) -> None:
    """Record the players' linearization points, and then take one step of the filter."""
    count, step = game.parameter_count, workspace.vectors[0]
    for index in range(game.participant_count):
        participant = workspace.participants[index]
        if not participant.is_fixed:
            gradient = tables.skill_gradients[participant.player_row]
            linear_term = sum_products(workspace.parameter_means, gradient, count)
            tables.players[participant.player_row].linearization_point = linear_term
    fill_zeros(step, count)
    # With two sides, the second forecast repeats the first.
    forecast_count = game.side_count if game.side_count > 2 else 1
    # The forecasts together have the weight of the pairs in the adaptive algorithm's own filter.
    pair_count = game.side_count * (game.side_count - 1) / 2
    weight = pool.learning_weight * compute_comparison_weight(game.side_count - 1.0)
    weight *= pair_count / forecast_count
    for index in range(forecast_count):
        team, side = teams[index], workspace.sides[index]
        if abs(side.skill_difference) < 2 * MAX_SKILL_DIFFERENCE:
            forecast = team.expected_score_sum / team.comparison_count
            score = team.score_sum / team.comparison_count
            add_forecast_error(
                tables,
                step,
                workspace.vectors[1],
                workspace.side_skill_gradients[index],
                count,
                (forecast, score, weight, side.attenuation),
            )
    apply_step(tables, step, count)
