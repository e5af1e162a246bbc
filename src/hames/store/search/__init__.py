"""The search indexes: collections of passages, found by their terms and their vectors."""
