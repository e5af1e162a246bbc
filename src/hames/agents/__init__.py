"""The agent program: its loop, its stages and its context window."""
