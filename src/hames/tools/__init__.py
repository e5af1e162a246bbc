"""Tools: the gate that every call passes through, and the transports that carry the calls."""
