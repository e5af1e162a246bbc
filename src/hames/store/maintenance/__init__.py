"""Looking after a store: erasure, retention, archiving and backups."""
