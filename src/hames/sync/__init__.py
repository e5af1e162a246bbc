"""Sending finished runs from a device to a central server."""
