"""Tools: one gate for every call, and the transports behind it."""
