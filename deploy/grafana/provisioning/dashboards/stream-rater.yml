apiVersion: 1
providers:
  - name: stream-rater
    type: file
    options:
      path: /etc/grafana/dashboards
