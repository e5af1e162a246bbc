"""Sagas, races and child runs. Like the rest of the kernel, these may use the inside of a `Scope`."""
