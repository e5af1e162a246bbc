"""Notifications between the processes that share a store. They may be lost, so every listener also polls."""
