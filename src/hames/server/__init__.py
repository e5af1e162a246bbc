"""Long-lived processes: the HTTP API, its workers and their background tasks."""
