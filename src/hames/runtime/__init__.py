"""Wires everything together: a project's definitions, the store, models, tools and a worker."""
