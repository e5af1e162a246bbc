"""How requests and replies look on the wire."""
