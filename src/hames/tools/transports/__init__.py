"""Transports carry a call to its tool. Each one tells a failure that changed nothing from an unknown outcome."""
