"""What the command line exits with, besides 0."""

FAILED = 1
BAD_USAGE = 2
NEEDS_SOMEONE = 3
