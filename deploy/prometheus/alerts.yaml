# For a scrape job named "tidegate". Database gauges are the same on every node, hence `max`.
groups:
  - name: tidegate
    rules:
      - alert: TidegateNodeDown
        expr: up{job="tidegate"} == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: TidegateMeteringOff
        expr: tidegate_metering == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} can't count checks. Its log has the cause."

      - alert: TidegateDatabaseDown
        expr: tidegate_database_up == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} has no database. Its checks stop after 5 minutes."

      - alert: TidegateUncountedCalls
        expr: sum(increase(tidegate_uncounted_calls_total[15m])) > 0
        labels: { severity: ticket }
        annotations:
          summary: Some checks were not counted.

      - alert: TidegateSlowChecks
        expr: histogram_quantile(0.99, sum by (le) (rate(tidegate_check_seconds_bucket[5m]))) > 0.025
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: One check in a hundred waits more than 25 ms for the counter store.

      - alert: TidegateLoopLag
        expr: >-
          histogram_quantile(0.99,
          sum by (instance, le) (rate(tidegate_loop_lag_seconds_bucket[5m]))) > 0.1
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} runs over 100 ms late. At 500 ms, SDKs stop waiting."

      - alert: TidegateChecksQueueing
        expr: min_over_time(tidegate_queued_checks[2m]) > 0
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} gets checks faster than the counter store answers."

      - alert: TidegateSheddingChecks
        expr: rate(tidegate_shed_checks_total[2m]) > 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} is overloaded, and answers some checks uncounted."

      - alert: TidegateStoreNearlyFull
        expr: tidegate_store_fullness > 0.9
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} will soon have no room for some new counters."

      - alert: TidegateWebhookBacklogOld
        expr: max(tidegate_webhook_backlog_age_seconds{circuit="closed"}) > 6 * 3600
        labels: { severity: ticket }
        annotations:
          summary: A webhook delivery has waited for more than 6 hours.

      - alert: TidegateWebhookCircuitOpen
        expr: max(tidegate_webhooks_behind{circuit="open"}) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: A webhook's circuit is open, and its backlog waits to be redelivered.

      - alert: TidegateRunsPilingUp
        expr: max(tidegate_runs_unfinished{stage="ready"}) > 15000
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: Runs are admitted faster than their targets answer.
