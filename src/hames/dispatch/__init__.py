"""Deciding which worker advances a run, and when: workers, schedules and Temporal."""
