# promtool test rules rules_test.yml
rule_files: [rules.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="hames", instance="a"}', values: 1x9 0x20}
      - {series: 'up{job="hames", instance="b"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: HamesDown, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesDown
        exp_alerts:
          - exp_labels: {job: hames, severity: critical}
            exp_annotations:
              summary: "No Hames server answers"
              runbook_url: docs/observability.md#hamesdown

  - interval: 1m
    input_series:
      - {series: 'hames_effects_in_doubt{job="hames", instance="a"}', values: 0x9 2x20}
      - {series: 'hames_effects_in_doubt{job="hames", instance="b"}', values: 0x9 2x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: HamesEffectInDoubt, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesEffectInDoubt
        exp_alerts:
          - exp_labels: {job: hames, severity: critical}
            exp_annotations:
              summary: "Effects in doubt wait for a person: 2"
              runbook_url: docs/observability.md#hameseffectindoubt

  - interval: 1m
    input_series:
      - {series: 'hames_alert_raised_timestamp_seconds{job="hames", name="model_down", subject="main", severity="critical"}', values: _x10 600x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: HamesModelDown, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesModelDown
        exp_alerts:
          - exp_labels: {job: hames, severity: critical, name: model_down, subject: main}
            exp_annotations:
              summary: "Model main is down"
              runbook_url: docs/observability.md#hamesmodeldown

  - interval: 1m
    input_series:
      - {series: 'hames_runs_ended_total{job="hames", instance="a", name="bad", status="succeeded"}', values: 0+8x30}
      - {series: 'hames_runs_ended_total{job="hames", instance="a", name="bad", status="failed"}', values: 0+2x30}
      - {series: 'hames_runs_ended_total{job="hames", instance="b", name="bad", status="succeeded"}', values: 0+8x30}
      - {series: 'hames_runs_ended_total{job="hames", instance="b", name="bad", status="failed"}', values: 0+2x30}
      - {series: 'hames_runs_ended_total{job="hames", instance="a", name="fine", status="succeeded"}', values: 0+95x30}
      - {series: 'hames_runs_ended_total{job="hames", instance="a", name="fine", status="failed"}', values: 0+5x30}
      - {series: 'hames_runs_ended_total{job="hames", instance="a", name="rare", status="succeeded"}', values: 0+0x30}
      - {series: 'hames_runs_ended_total{job="hames", instance="a", name="rare", status="failed"}', values: 0+0.2x30}
    alert_rule_test:
      - {eval_time: 3m, alertname: HamesRunFailureRate, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesRunFailureRate
        exp_alerts:
          - exp_labels: {job: hames, severity: error, name: bad}
            exp_annotations:
              summary: "20% of the runs of bad fail"
              runbook_url: docs/observability.md#hamesrunfailurerate

  - interval: 1m
    input_series:
      - {series: 'hames_tool_state{job="hames", tool="pay", state="down"}', values: 0x9 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: HamesToolRemoved, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesToolRemoved
        exp_alerts:
          - exp_labels: {job: hames, severity: error, tool: pay, state: down}
            exp_annotations:
              summary: "Tool pay is down, and is no longer offered to agents"
              runbook_url: docs/observability.md#hamestoolremoved

  - interval: 1m
    input_series:
      - {series: 'hames_queue_delay_seconds{job="hames"}', values: 5x9 120x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: HamesQueueStalled, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesQueueStalled
        exp_alerts:
          - exp_labels: {job: hames, severity: error}
            exp_annotations:
              summary: "A due run has had no worker for 2m 0s"
              runbook_url: docs/observability.md#hamesqueuestalled

  - interval: 1m
    input_series:
      - {series: 'hames_model_requests_total{job="hames", instance="a", model="bad", outcome="ok"}', values: 0+94x30}
      - {series: 'hames_model_requests_total{job="hames", instance="a", model="bad", outcome="content_filter"}', values: 0+6x30}
      - {series: 'hames_model_requests_total{job="hames", instance="a", model="fine", outcome="ok"}', values: 0+96x30}
      - {series: 'hames_model_requests_total{job="hames", instance="a", model="fine", outcome="content_filter"}', values: 0+4x30}
    alert_rule_test:
      - {eval_time: 3m, alertname: HamesContentFilterRate, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesContentFilterRate
        exp_alerts:
          - exp_labels: {job: hames, severity: warning, model: bad}
            exp_annotations:
              summary: "A content filter stops 6% of the requests to bad"
              runbook_url: docs/observability.md#hamescontentfilterrate

  - interval: 1m
    input_series:
      - {series: 'hames_model_first_outputs_total{job="hames", instance="a", model="bad", result="valid"}', values: 0+84x30}
      - {series: 'hames_model_first_outputs_total{job="hames", instance="a", model="bad", result="invalid"}', values: 0+16x30}
      - {series: 'hames_model_first_outputs_total{job="hames", instance="a", model="fine", result="valid"}', values: 0+86x30}
      - {series: 'hames_model_first_outputs_total{job="hames", instance="a", model="fine", result="invalid"}', values: 0+14x30}
    alert_rule_test:
      - {eval_time: 3m, alertname: HamesFirstTryJsonFailureRate, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesFirstTryJsonFailureRate
        exp_alerts:
          - exp_labels: {job: hames, severity: warning, model: bad}
            exp_annotations:
              summary: "16% of the first JSON replies of bad are unusable"
              runbook_url: docs/observability.md#hamesfirsttryjsonfailurerate

  - interval: 1m
    input_series:
      - {series: 'hames_tool_state{job="hames", tool="pay", state="degraded"}', values: 0x9 1x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: HamesToolDegraded, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesToolDegraded
        exp_alerts:
          - exp_labels: {job: hames, severity: warning, tool: pay, state: degraded}
            exp_annotations:
              summary: "Tool pay misses its SLA"
              runbook_url: docs/observability.md#hamestooldegraded

  - interval: 1m
    input_series:
      - {series: 'hames_runs{job="hames", status="blocked"}', values: 1x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: HamesRunsBlocked, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesRunsBlocked
        exp_alerts:
          - exp_labels: {job: hames, severity: warning, status: blocked}
            exp_annotations:
              summary: "Blocked runs wait for a person: 1"
              runbook_url: docs/observability.md#hamesrunsblocked

  - interval: 1m
    input_series:
      - {series: 'hames_alert_raised_timestamp_seconds{job="hames", name="schedule_failed", subject="report", severity="error"}', values: _x10 600x20}
      - {series: 'hames_alert_raised_timestamp_seconds{job="hames", name="archive_failed", subject="archive", severity="warning"}', values: -7200+0x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: HamesRuntimeTrouble, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesRuntimeTrouble
        exp_alerts:
          - exp_labels: {job: hames, severity: warning, name: schedule_failed, subject: report}
            exp_annotations:
              summary: "schedule_failed: report"
              runbook_url: docs/observability.md#hamesruntimetrouble

  - interval: 1m
    input_series:
      - {series: 'hames_telemetry_dropped_total{job="hames", what="traces"}', values: 3x9 4+1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: HamesTelemetryDropped, exp_alerts: []}
      - eval_time: 20m
        alertname: HamesTelemetryDropped
        exp_alerts:
          - exp_labels: {job: hames, severity: info, what: traces}
            exp_annotations:
              summary: "Hames is dropping traces"
              runbook_url: docs/observability.md#hamestelemetrydropped
