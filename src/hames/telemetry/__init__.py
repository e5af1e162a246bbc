"""Metrics, traces, alerts and logs. Telemetry is derived from the journal, and never fails or delays a run."""
