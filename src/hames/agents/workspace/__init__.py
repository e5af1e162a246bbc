"""The files that the agents of a thread, or of a run with no thread, work on."""
