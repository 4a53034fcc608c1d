# Generated from deploy/monitoring/rules.py by `make generate`.
groups:
- name: stream-rater-service
  rules:
  - alert: StreamRaterAbsent
    expr: absent(stream_rater_build_info{job!=""})
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: No worker is running.
      description: Prometheus has scraped no worker for 5 minutes. Games accumulate in Kafka.
      runbook_url: docs/runbook.md#streamraterabsent
  - alert: StreamRaterWorkerNotReady
    expr: stream_rater_ready{job!=""} == 0 or up{job!=""} == 0 and on (job) stream_rater_build_info{job!=""}
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: A worker is down or not ready.
      description: '{{ $labels.instance }} has not been ready for 10 minutes.'
      runbook_url: docs/runbook.md#streamraterworkernotready
  - alert: StreamRaterStalled
    expr: group by (job, instance) (changes(stream_rater_published_until_timestamp_seconds{job!=""}[2m])
      == 0) or sum by (job, instance) (stream_rater_input_lag_games{job!=""}) > 0 and sum by (job, instance)
      (rate(stream_rater_games_received_total{job!=""}[2m])) == 0 or sum by (job) (stream_rater_partitions{job!=""})
      == 0
    for: 3m
    labels:
      severity: critical
    annotations:
      summary: Game processing has stalled.
      description: '{{ or $labels.instance "The service" }} has made no progress for at least 3 minutes.'
      runbook_url: docs/runbook.md#streamraterstalled
  - alert: StreamRaterPartitionRefused
    expr: sum by (job, instance) (stream_rater_partitions{job!="", state="refused"}) > 0
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: Kafka has lost or changed ledger records.
      description: '{{ $labels.instance }} has rejected {{ $value }} ledger partitions. See its log for
        the cause.'
      runbook_url: docs/runbook.md#streamraterpartitionrefused
  - alert: StreamRaterPoolHalted
    expr: sum by (job, pool, partition, offset) (stream_rater_pool_halted{job!=""}) > 0
    for: 0m
    labels:
      severity: critical
    annotations:
      summary: An unexpected error has halted a pool.
      description: Pool {{ $labels.pool }} is halted at offset {{ $labels.offset }} of ledger partition
        {{ $labels.partition }}. Run `stream-rater check` for the cause.
      runbook_url: docs/runbook.md#streamraterpoolhalted
  - alert: StreamRaterInputExpired
    expr: sum by (job) (increase(stream_rater_input_expired_total{job!=""}[1h])) > 0 or sum by (job) (stream_rater_input_expired_total{job!=""}
      > 0 unless stream_rater_input_expired_total{job!=""} offset 1h)
    for: 0m
    labels:
      severity: critical
    annotations:
      summary: Games were deleted before they were rated.
      description: Kafka's retention deleted input records that no worker had consumed.
      runbook_url: docs/runbook.md#streamraterinputexpired
  - alert: StreamRaterLagGrowing
    expr: deriv(((sum by (job) (stream_rater_input_lag_games{job!=""}) + sum by (job) (stream_rater_ledger_lag_games{job!=""})
      or sum by (job) (stream_rater_input_lag_games{job!=""})))[10m:1m]) > 0 and max by (job) (clamp_min(timestamp(stream_rater_published_until_timestamp_seconds{job!=""})
      - stream_rater_published_until_timestamp_seconds{job!=""}, 0) or clamp_min(timestamp(stream_rater_input_waiting_since_timestamp_seconds{job!=""})
      - stream_rater_input_waiting_since_timestamp_seconds{job!=""}, 0)) > 60
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Games arrive faster than they are rated.
      description: The lag exceeds one minute, and the backlog has grown for 10 minutes.
      runbook_url: docs/runbook.md#streamraterlaggrowing
  - alert: StreamRaterThrottled
    expr: sum by (job, instance, request) (rate(stream_rater_throttle_seconds_total{job!=""}[5m])) > 0.25
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A Kafka quota limits the throughput.
      description: Brokers have delayed the {{ $labels.request }} requests of {{ $labels.instance }} for
        15 minutes.
      runbook_url: docs/runbook.md#streamraterthrottled
  - alert: StreamRaterDeadLetters
    expr: sum by (job) (increase(stream_rater_games_rejected_total{job!=""}[5m])) >= 20 and sum by (job)
      (increase(stream_rater_games_rejected_total{job!=""}[5m])) > 0.01 * sum by (job) (increase(stream_rater_games_received_total{job!=""}[5m]))
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: Many games are being rejected.
      description: '{{ $value | printf "%.0f" }} games, over 1% of the input, were rejected in 5 minutes.'
      runbook_url: docs/runbook.md#streamraterdeadletters
  - alert: StreamRaterHistoryBehind
    expr: clamp_min(timestamp(stream_rater_history_recorded_until_timestamp_seconds{job!=""}) - stream_rater_history_recorded_until_timestamp_seconds{job!=""},
      0) > 900
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The history database is out of date.
      description: The history lag of {{ $labels.instance }} is {{ $value | humanizeDuration }}.
      runbook_url: docs/runbook.md#streamraterhistorybehind
  - alert: StreamRaterSettingsIgnored
    expr: sum by (job) (stream_rater_settings_ignored{job!=""}) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A change to the pools file is ignored.
      description: The ledger contains different settings with the same or a higher revision.
      runbook_url: docs/runbook.md#streamratersettingsignored
- name: stream-rater-quality
  interval: 2m
  rules:
  - record: job_pool_model:stream_rater_gain:1d
    expr: (sum by (job, pool, model, role, over) (increase(stream_rater_compared_rival_log_loss_total{job!="",
      pool!="(other)"}[1d])) - sum by (job, pool, model, role, over) (increase(stream_rater_compared_own_log_loss_total{job!="",
      pool!="(other)"}[1d]))) / (sum by (job, pool, model, role, over) (increase(stream_rater_compared_games_total{job!="",
      pool!="(other)"}[1d])) > 0)
  - record: job_pool_model:stream_rater_gain_error:1d
    expr: sqrt(clamp_min(sum by (job, pool, model, role, over) (increase(stream_rater_compared_squares_total{job!="",
      pool!="(other)"}[1d])) / (sum by (job, pool, model, role, over) (increase(stream_rater_compared_games_total{job!="",
      pool!="(other)"}[1d])) > 0) - ((sum by (job, pool, model, role, over) (increase(stream_rater_compared_rival_log_loss_total{job!="",
      pool!="(other)"}[1d])) - sum by (job, pool, model, role, over) (increase(stream_rater_compared_own_log_loss_total{job!="",
      pool!="(other)"}[1d]))) / (sum by (job, pool, model, role, over) (increase(stream_rater_compared_games_total{job!="",
      pool!="(other)"}[1d])) > 0)) ^ 2, 0) / sum by (job, pool, model, role, over) (increase(stream_rater_compared_games_total{job!="",
      pool!="(other)"}[1d])))
  - record: job_pool_model:stream_rater_compared_games:1d
    expr: sum by (job, pool, model, role, over) (increase(stream_rater_compared_games_total{job!="", pool!="(other)"}[1d]))
  - record: job_pool_model:stream_rater_gain_over_coin:1d
    expr: 0.693147 - sum by (job, pool, model) (increase(stream_rater_log_loss_total{job!="", pool!="(other)",
      role="live"}[1d])) / (sum by (job, pool, model) (increase(stream_rater_forecasts_total{job!="",
      pool!="(other)", role="live"}[1d])) > 0)
  - record: job_pool_model:stream_rater_log_loss_error:1d
    expr: sqrt(clamp_min(sum by (job, pool, model) (increase(stream_rater_log_loss_squares_total{job!="",
      pool!="(other)", role="live"}[1d])) / (sum by (job, pool, model) (increase(stream_rater_forecasts_total{job!="",
      pool!="(other)", role="live"}[1d])) > 0) - (sum by (job, pool, model) (increase(stream_rater_log_loss_total{job!="",
      pool!="(other)", role="live"}[1d])) / (sum by (job, pool, model) (increase(stream_rater_forecasts_total{job!="",
      pool!="(other)", role="live"}[1d])) > 0)) ^ 2, 0) / sum by (job, pool, model) (increase(stream_rater_forecasts_total{job!="",
      pool!="(other)", role="live"}[1d])))
  - record: job_pool_model:stream_rater_forecasts:1d
    expr: sum by (job, pool, model) (increase(stream_rater_forecasts_total{job!="", pool!="(other)", role="live"}[1d]))
  - record: job_pool_model:stream_rater_slope:1d
    expr: 1 + (sum by (job, pool, model) (increase(stream_rater_slope_scored_total{job!="", pool!="(other)",
      role="live"}[1d])) - sum by (job, pool, model) (increase(stream_rater_slope_expected_total{job!="",
      pool!="(other)", role="live"}[1d]))) / (sum by (job, pool, model) (increase(stream_rater_slope_information_total{job!="",
      pool!="(other)", role="live"}[1d])) > 0)
  - record: job_pool_model:stream_rater_slope_error:1d
    expr: 1 / sqrt(sum by (job, pool, model) (increase(stream_rater_slope_information_total{job!="", pool!="(other)",
      role="live"}[1d])) > 0)
  - alert: StreamRaterWorseThanBaseline
    expr: 1000 * (-job_pool_model:stream_rater_gain:1d{job!="", role="live", over="baseline"} > 0.005
      > 3 * job_pool_model:stream_rater_gain_error:1d and job_pool_model:stream_rater_compared_games:1d
      >= 500)
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: The live model predicts worse than fixed-K Elo.
      description: In pool {{ $labels.pool }}, model {{ $labels.model }} has a log-loss {{ $value | printf
        "%.0f" }} millinats per game above Elo's over the last day.
      runbook_url: docs/runbook.md#streamraterworsethanbaseline
  - alert: StreamRaterWorseThanCoin
    expr: 1000 * (-job_pool_model:stream_rater_gain_over_coin:1d{job!=""} > 0.005 > 3 * job_pool_model:stream_rater_log_loss_error:1d
      and job_pool_model:stream_rater_forecasts:1d >= 500)
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: The live model predicts worse than a coin flip.
      description: In pool {{ $labels.pool }}, model {{ $labels.model }} has a log-loss {{ $value | printf
        "%.0f" }} millinats per game above a coin flip's over the last day.
      runbook_url: docs/runbook.md#streamraterworsethancoin
  - alert: StreamRaterMiscalibrated
    expr: job_pool_model:stream_rater_slope:1d{job!=""} and (abs(job_pool_model:stream_rater_slope:1d{job!=""}
      - 1) > 0.25 > 3 * job_pool_model:stream_rater_slope_error:1d and job_pool_model:stream_rater_forecasts:1d
      >= 500)
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: The calibration slope is far from 1.
      description: In pool {{ $labels.pool }}, model {{ $labels.model }} has a slope of {{ $value | printf
        "%.2f" }} over the last day.
      runbook_url: docs/runbook.md#streamratermiscalibrated
  - alert: StreamRaterShadowBeatsLive
    expr: 1000 * (job_pool_model:stream_rater_gain:1d{job!="", over="live"} > 0.005 > 3 * job_pool_model:stream_rater_gain_error:1d
      and job_pool_model:stream_rater_compared_games:1d >= 500)
    for: 30m
    labels:
      severity: info
    annotations:
      summary: A shadow model predicts significantly better than the live model.
      description: In pool {{ $labels.pool }}, model {{ $labels.model }} has a log-loss {{ $value | printf
        "%.0f" }} millinats per game below the live model's over the last day.
      runbook_url: docs/runbook.md#streamratershadowbeatslive
  - alert: StreamRaterInflation
    expr: (avg by (job, pool) (avg_over_time(stream_rater_pool_mean_active_rating{job!=""}[1d])) - avg
      by (job, pool) (avg_over_time(stream_rater_pool_mean_active_rating{job!=""}[1d] offset 7d))) and
      abs(avg by (job, pool) (avg_over_time(stream_rater_pool_mean_active_rating{job!=""}[1d])) - avg
      by (job, pool) (avg_over_time(stream_rater_pool_mean_active_rating{job!=""}[1d] offset 7d))) > 25
      and avg by (job, pool) (avg_over_time(stream_rater_pool_active_players{job!=""}[1d])) >= 200 and
      avg by (job, pool) (avg_over_time(stream_rater_pool_active_players{job!=""}[1d] offset 7d)) >= 200
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: Ratings are inflating or deflating.
      description: In pool {{ $labels.pool }}, the mean active rating changed by {{ $value | printf "%+.0f"
        }} points in a week.
      runbook_url: docs/runbook.md#streamraterinflation
  - alert: StreamRaterFirstSideImplausible
    expr: sum by (job, pool) (increase(stream_rater_first_side_score_total{job!="", pool!="(other)"}[1d]))
      / (sum by (job, pool) (increase(stream_rater_first_side_games_total{job!="", pool!="(other)"}[1d]))
      > 0) and abs(sum by (job, pool) (increase(stream_rater_first_side_score_total{job!="", pool!="(other)"}[1d]))
      / (sum by (job, pool) (increase(stream_rater_first_side_games_total{job!="", pool!="(other)"}[1d]))
      > 0) - 0.5) > 0.25 and sum by (job, pool) (increase(stream_rater_first_side_games_total{job!="",
      pool!="(other)"}[1d])) >= 500
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: The first side's score is implausible.
      description: In pool {{ $labels.pool }}, the first side has scored {{ $value | humanizePercentage
        }} over the last day.
      runbook_url: docs/runbook.md#streamraterfirstsideimplausible
