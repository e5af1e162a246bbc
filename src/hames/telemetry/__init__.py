"""Metrics, traces, alerts and logs. They are derived from the journal, and can neither fail a run nor hold it up."""
