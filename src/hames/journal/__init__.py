"""A run's record: its events, how they are encoded, and the pure fold over them. No I/O happens here."""
