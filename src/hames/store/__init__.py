"""Durable storage. The SQL is written once, and a `Database` runs it on SQLite or PostgreSQL."""
