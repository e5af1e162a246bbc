"""The Temporal side of a fleet. Temporal sees runs' uids and delays, and nothing of their contents."""
