"""PostgreSQL: a database, the leases of its workers, and a relay for hints."""
