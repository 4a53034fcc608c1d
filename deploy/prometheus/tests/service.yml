# promtool test rules deploy/prometheus/tests/service.yml
rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: Absent fires when no worker is scraped
    interval: 1m
    input_series:
      - series: stream_rater_build_info{job="r", instance="a"}
        values: 1x10 stale
    alert_rule_test:
      - {alertname: StreamRaterAbsent, eval_time: 10m, exp_alerts: []}
      - alertname: StreamRaterAbsent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No worker is running.
              description: Prometheus has scraped no worker for 5 minutes. Games accumulate in Kafka.
              runbook_url: docs/runbook.md#streamraterabsent

  # Instance a is ready, b is never ready, c is down, d starts slowly, and e is another service.
  - name: WorkerNotReady fires for a worker that stays down or unready
    interval: 1m
    input_series:
      - series: stream_rater_build_info{job="r", instance="a"}
        values: 1x30
      - series: stream_rater_ready{job="r", instance="a"}
        values: 1x30
      - series: stream_rater_ready{job="r", instance="b"}
        values: 0x30
      - series: up{job="r", instance="c"}
        values: 0x30
      - series: stream_rater_ready{job="r", instance="d"}
        values: 0x8 1x21
      - series: up{job="other", instance="e"}
        values: 0x30
    alert_rule_test:
      - {alertname: StreamRaterWorkerNotReady, eval_time: 9m, exp_alerts: []}
      - alertname: StreamRaterWorkerNotReady
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: r, instance: b, severity: warning}
            exp_annotations:
              summary: A worker is down or not ready.
              description: b has not been ready for 10 minutes.
              runbook_url: docs/runbook.md#streamraterworkernotready
          - exp_labels: {job: r, instance: c, severity: warning}
            exp_annotations:
              summary: A worker is down or not ready.
              description: c has not been ready for 10 minutes.
              runbook_url: docs/runbook.md#streamraterworkernotready

  # Instance a is idle, b stops publishing, c stops consuming, and d drains a backlog.
  - name: Stalled fires when publishing or consuming stops, or no partition is assigned
    interval: 30s
    input_series:
      - series: stream_rater_published_until_timestamp_seconds{job="r", instance="a", partition="0"}
        values: 0+30x40
      - series: stream_rater_input_lag_games{job="r", instance="a"}
        values: 0x40
      - series: stream_rater_games_received_total{job="r", instance="a"}
        values: 7x40
      - series: stream_rater_partitions{job="r", instance="a"}
        values: 1x40
      - series: stream_rater_published_until_timestamp_seconds{job="r", instance="b", partition="1"}
        values: 0+30x20 600x19
      - series: stream_rater_input_lag_games{job="r", instance="c"}
        values: 50x40
      - series: stream_rater_games_received_total{job="r", instance="c"}
        values: 0+10x20 200x19
      - series: stream_rater_input_lag_games{job="r", instance="d"}
        values: 9000-100x40
      - series: stream_rater_games_received_total{job="r", instance="d"}
        values: 0+100x40
      - series: stream_rater_partitions{job="unassigned", instance="e"}
        values: 2x20 0x19
    alert_rule_test:
      - {alertname: StreamRaterStalled, eval_time: 10m, exp_alerts: []}
      - alertname: StreamRaterStalled
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: r, instance: b, severity: critical}
            exp_annotations:
              summary: Game processing has stalled.
              description: b has made no progress for at least 3 minutes.
              runbook_url: docs/runbook.md#streamraterstalled
          - exp_labels: {job: r, instance: c, severity: critical}
            exp_annotations:
              summary: Game processing has stalled.
              description: c has made no progress for at least 3 minutes.
              runbook_url: docs/runbook.md#streamraterstalled
          - exp_labels: {job: unassigned, severity: critical}
            exp_annotations:
              summary: Game processing has stalled.
              description: The service has made no progress for at least 3 minutes.
              runbook_url: docs/runbook.md#streamraterstalled

  - name: PartitionRefused fires for rejected ledger partitions
    interval: 1m
    input_series:
      - series: stream_rater_partitions{job="r", instance="a", state="rating"}
        values: 2x20
      - series: stream_rater_partitions{job="r", instance="a", state="refused"}
        values: 0x10 2x9
    alert_rule_test:
      - {alertname: StreamRaterPartitionRefused, eval_time: 10m, exp_alerts: []}
      - alertname: StreamRaterPartitionRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: r, instance: a, severity: critical}
            exp_annotations:
              summary: Kafka has lost or changed ledger records.
              description: a has rejected 2 ledger partitions. See its log for the cause.
              runbook_url: docs/runbook.md#streamraterpartitionrefused

  - name: PoolHalted names the pool and the offset until the pool is resumed
    interval: 1m
    input_series:
      - series: stream_rater_pool_halted{job="r", instance="a", pool="blitz", partition="1", offset="1234567"}
        values: 1x4 stale
    alert_rule_test:
      - alertname: StreamRaterPoolHalted
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: r, pool: blitz, partition: "1", offset: "1234567", severity: critical}
            exp_annotations:
              summary: An unexpected error has halted a pool.
              description: Pool blitz is halted at offset 1234567 of ledger partition 1. Run `stream-rater check` for the cause.
              runbook_url: docs/runbook.md#streamraterpoolhalted
      - {alertname: StreamRaterPoolHalted, eval_time: 6m, exp_alerts: []}

  - name: InputExpired fires for input that expired while a worker ran or before it started
    interval: 1m
    input_series:
      - series: stream_rater_input_expired_total{job="running"}
        values: 0x70 5x19
      - series: stream_rater_input_expired_total{job="at-startup"}
        values: _x70 9x19
      - series: stream_rater_input_expired_total{job="unchanged"}
        values: 3x90
    alert_rule_test:
      - {alertname: StreamRaterInputExpired, eval_time: 65m, exp_alerts: []}
      - alertname: StreamRaterInputExpired
        eval_time: 80m
        exp_alerts:
          - exp_labels: {job: running, severity: critical}
            exp_annotations:
              summary: Games were deleted before they were rated.
              description: Kafka's retention deleted input records that no worker had consumed.
              runbook_url: docs/runbook.md#streamraterinputexpired
          - exp_labels: {job: at-startup, severity: critical}
            exp_annotations:
              summary: Games were deleted before they were rated.
              description: Kafka's retention deleted input records that no worker had consumed.
              runbook_url: docs/runbook.md#streamraterinputexpired

  - name: LagGrowing fires for a growing input or ledger backlog, unless the lag is small
    interval: 1m
    input_series:
      - series: stream_rater_input_lag_games{job="input"}
        values: 0+3000x30
      - series: stream_rater_input_waiting_since_timestamp_seconds{job="input"}
        values: 0+40x30
      - series: stream_rater_input_lag_games{job="ledger"}
        values: 0x30
      - series: stream_rater_ledger_lag_games{job="ledger"}
        values: 0+100x30
      - series: stream_rater_published_until_timestamp_seconds{job="ledger"}
        values: 0+30x30
      - series: stream_rater_input_lag_games{job="draining"}
        values: 900000-3000x30
      - series: stream_rater_input_waiting_since_timestamp_seconds{job="draining"}
        values: 0+20x30
      - series: stream_rater_input_lag_games{job="small"}
        values: 0+10x30
      - series: stream_rater_input_waiting_since_timestamp_seconds{job="small"}
        values: 0+59x30
    alert_rule_test:
      - {alertname: StreamRaterLagGrowing, eval_time: 9m, exp_alerts: []}
      - alertname: StreamRaterLagGrowing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: input, severity: warning}
            exp_annotations:
              summary: Games arrive faster than they are rated.
              description: The lag exceeds one minute, and the backlog has grown for 10 minutes.
              runbook_url: docs/runbook.md#streamraterlaggrowing
          - exp_labels: {job: ledger, severity: warning}
            exp_annotations:
              summary: Games arrive faster than they are rated.
              description: The lag exceeds one minute, and the backlog has grown for 10 minutes.
              runbook_url: docs/runbook.md#streamraterlaggrowing

  - name: DeadLetters fires for a burst, but not for a low fraction or a low count
    interval: 1m
    input_series:
      - series: stream_rater_games_received_total{job="burst"}
        values: 0+1000x20
      - series: stream_rater_games_rejected_total{job="burst"}
        values: 0x9 0+100x10
      - series: stream_rater_games_received_total{job="low-fraction"}
        values: 0+100000x20
      - series: stream_rater_games_rejected_total{job="low-fraction"}
        values: 0+100x20
      - series: stream_rater_games_received_total{job="low-count"}
        values: 0+2x20
      - series: stream_rater_games_rejected_total{job="low-count"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: StreamRaterDeadLetters, eval_time: 10m, exp_alerts: []}
      - alertname: StreamRaterDeadLetters
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: burst, severity: warning}
            exp_annotations:
              summary: Many games are being rejected.
              description: 500 games, over 1% of the input, were rejected in 5 minutes.
              runbook_url: docs/runbook.md#streamraterdeadletters

  - name: SettingsIgnored fires for a persistent mismatch, but not during a rollout
    interval: 1m
    input_series:
      - series: stream_rater_settings_ignored{job="persistent"}
        values: 1x30
      - series: stream_rater_settings_ignored{job="rollout"}
        values: 1x10 0x19
    alert_rule_test:
      - {alertname: StreamRaterSettingsIgnored, eval_time: 10m, exp_alerts: []}
      - alertname: StreamRaterSettingsIgnored
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: persistent, severity: warning}
            exp_annotations:
              summary: A change to the pools file is ignored.
              description: The ledger contains different settings with the same or a higher revision.
              runbook_url: docs/runbook.md#streamratersettingsignored

  - name: HistoryBehind fires only for the worker whose sink has stopped
    interval: 1m
    input_series:
      - series: stream_rater_history_recorded_until_timestamp_seconds{job="r", instance="a"}
        values: 0+60x5 300x40
      - series: stream_rater_history_recorded_until_timestamp_seconds{job="r", instance="b"}
        values: 0+59x45
    alert_rule_test:
      - {alertname: StreamRaterHistoryBehind, eval_time: 30m, exp_alerts: []}
      - alertname: StreamRaterHistoryBehind
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: r, instance: a, severity: warning}
            exp_annotations:
              summary: The history database is out of date.
              description: The history lag of a is 35m 0s.
              runbook_url: docs/runbook.md#streamraterhistorybehind

  - name: Throttled fires for sustained throttling, but not for a burst or for short delays
    interval: 1m
    input_series:
      - series: stream_rater_throttle_seconds_total{job="r", instance="sustained", request="produce"}
        values: 0+50x30
      - series: stream_rater_throttle_seconds_total{job="r", instance="burst", request="produce"}
        values: 0+60x5 300x24
      - series: stream_rater_throttle_seconds_total{job="r", instance="short", request="fetch"}
        values: 0+5x30
    alert_rule_test:
      - {alertname: StreamRaterThrottled, eval_time: 10m, exp_alerts: []}
      - alertname: StreamRaterThrottled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: r, instance: sustained, request: produce, severity: warning}
            exp_annotations:
              summary: A Kafka quota limits the throughput.
              description: Brokers have delayed the produce requests of sustained for 15 minutes.
              runbook_url: docs/runbook.md#streamraterthrottled
