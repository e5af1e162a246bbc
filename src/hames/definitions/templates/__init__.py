"""Sandboxed Jinja templates. `render` is the entry point, and the other modules implement it."""
