global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: stream-rater
    static_configs:
      - targets: [worker-1:6066, worker-2:6066]
