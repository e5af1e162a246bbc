# Every server on a store reports the same totals, so `max without (instance)` comes before any sum.
groups:
  - name: hames
    rules:
      - alert: HamesDown
        expr: max by (job) (up{job="hames"}) == 0 or absent(up{job="hames"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No Hames server answers"
          runbook_url: docs/observability.md#hamesdown

      - alert: HamesEffectInDoubt
        expr: max without (instance) (hames_effects_in_doubt) > 0
        labels: {severity: critical}
        annotations:
          summary: "Effects in doubt wait for a person: {{ $value }}"
          runbook_url: docs/observability.md#hameseffectindoubt

      - alert: HamesModelDown
        expr: max without (instance) (hames_alert_raised_timestamp_seconds{name="model_down"})
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.subject }} is down"
          runbook_url: docs/observability.md#hamesmodeldown

      - alert: HamesRunFailureRate
        expr: |
          sum by (job, name) (max without (instance) (increase(hames_runs_ended_total{status="failed"}[15m])))
          / sum by (job, name) (max without (instance) (increase(hames_runs_ended_total{status!="cancelled"}[15m]))) > 0.1
          and sum by (job, name) (max without (instance) (increase(hames_runs_ended_total{status!="cancelled"}[15m]))) >= 10
        for: 5m
        labels: {severity: error}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the runs of {{ $labels.name }} fail"
          runbook_url: docs/observability.md#hamesrunfailurerate

      - alert: HamesToolRemoved
        expr: max without (instance) (hames_tool_state{state="down"}) == 1
        labels: {severity: error}
        annotations:
          summary: "Tool {{ $labels.tool }} is down, and is no longer offered to agents"
          runbook_url: docs/observability.md#hamestoolremoved

      - alert: HamesQueueStalled
        expr: max without (instance) (hames_queue_delay_seconds) > 60
        for: 5m
        labels: {severity: error}
        annotations:
          summary: "A due run has had no worker for {{ $value | humanizeDuration }}"
          runbook_url: docs/observability.md#hamesqueuestalled

      - alert: HamesContentFilterRate
        expr: |
          sum by (job, model) (max without (instance) (increase(hames_model_requests_total{outcome="content_filter"}[15m])))
          / sum by (job, model) (max without (instance) (increase(hames_model_requests_total[15m]))) > 0.05
          and sum by (job, model) (max without (instance) (increase(hames_model_requests_total[15m]))) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A content filter stops {{ $value | humanizePercentage }} of the requests to {{ $labels.model }}"
          runbook_url: docs/observability.md#hamescontentfilterrate

      - alert: HamesFirstTryJsonFailureRate
        expr: |
          sum by (job, model) (max without (instance) (increase(hames_model_first_outputs_total{result="invalid"}[15m])))
          / sum by (job, model) (max without (instance) (increase(hames_model_first_outputs_total[15m]))) > 0.15
          and sum by (job, model) (max without (instance) (increase(hames_model_first_outputs_total[15m]))) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the first JSON replies of {{ $labels.model }} are unusable"
          runbook_url: docs/observability.md#hamesfirsttryjsonfailurerate

      - alert: HamesToolDegraded
        expr: max without (instance) (hames_tool_state{state="degraded"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Tool {{ $labels.tool }} misses its SLA"
          runbook_url: docs/observability.md#hamestooldegraded

      - alert: HamesRunsBlocked
        expr: max without (instance) (hames_runs{status="blocked"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Blocked runs wait for a person: {{ $value }}"
          runbook_url: docs/observability.md#hamesrunsblocked

      - alert: HamesRuntimeTrouble
        expr: |
          max without (instance) (hames_alert_raised_timestamp_seconds{name=~"definitions_broken|temporal_unreachable"})
          or time() - max without (instance) (hames_alert_raised_timestamp_seconds{name=~"schedule_failed|archive_failed|sync_refused|canary_rolled_back|vectors_unavailable"}) < 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }}: {{ $labels.subject }}"
          runbook_url: docs/observability.md#hamesruntimetrouble

      - alert: HamesTelemetryDropped
        expr: sum by (job, what) (max without (instance) (increase(hames_telemetry_dropped_total[15m]))) > 0
        labels: {severity: info}
        annotations:
          summary: "Hames is dropping {{ $labels.what }}"
          runbook_url: docs/observability.md#hamestelemetrydropped
