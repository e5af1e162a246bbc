"""The command line's exit codes, other than 0 for success."""

FAILED = 1
BAD_USAGE = 2
NEEDS_SOMEONE = 3
