# promtool test rules deploy/prometheus/alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: tidegate_metering{instance="a"}
        values: 1 0 1 0 0 0
      - series: tidegate_uncounted_calls_total{instance="a"}
        values: 0 0 0 5 9 9
    alert_rule_test:
      - { eval_time: 2m, alertname: TidegateMeteringOff, exp_alerts: [] }
      - { eval_time: 2m, alertname: TidegateUncountedCalls, exp_alerts: [] }
      - eval_time: 5m
        alertname: TidegateMeteringOff
        exp_alerts:
          - exp_labels: { severity: page, instance: a }
            exp_annotations: { summary: "a can't count checks. Its log has the cause." }
      - eval_time: 5m
        alertname: TidegateUncountedCalls
        exp_alerts:
          - exp_labels: { severity: ticket }
            exp_annotations: { summary: Some checks were not counted. }

  - interval: 1m
    input_series:
      - series: tidegate_store_fullness{instance="a"}
        values: 0.5x3 0.95x8
      - series: tidegate_queued_checks{instance="a"}
        values: 0 0 900 0 900x8
      - series: tidegate_shed_checks_total{instance="a"}
        values: 0 0 0 0 0+500x8
      - series: tidegate_loop_lag_seconds_bucket{instance="a", le="0.1"}
        values: 0+600x3 2300+500x8
      - series: tidegate_loop_lag_seconds_bucket{instance="a", le="0.25"}
        values: 0+600x12
      - series: tidegate_loop_lag_seconds_bucket{instance="a", le="+Inf"}
        values: 0+600x12
    alert_rule_test:
      - { eval_time: 3m, alertname: TidegateChecksQueueing, exp_alerts: [] }
      - { eval_time: 3m, alertname: TidegateSheddingChecks, exp_alerts: [] }
      - { eval_time: 3m, alertname: TidegateLoopLag, exp_alerts: [] }
      - { eval_time: 3m, alertname: TidegateStoreNearlyFull, exp_alerts: [] }
      - eval_time: 12m
        alertname: TidegateStoreNearlyFull
        exp_alerts:
          - exp_labels: { severity: ticket, instance: a }
            exp_annotations: { summary: a will soon have no room for some new counters. }
      - eval_time: 12m
        alertname: TidegateChecksQueueing
        exp_alerts:
          - exp_labels: { severity: ticket, instance: a }
            exp_annotations: { summary: a gets checks faster than the counter store answers. }
      - eval_time: 12m
        alertname: TidegateSheddingChecks
        exp_alerts:
          - exp_labels: { severity: page, instance: a }
            exp_annotations: { summary: "a is overloaded, and answers some checks uncounted." }
      - eval_time: 12m
        alertname: TidegateLoopLag
        exp_alerts:
          - exp_labels: { severity: ticket, instance: a }
            exp_annotations: { summary: "a runs over 100 ms late. At 500 ms, SDKs stop waiting." }
