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
