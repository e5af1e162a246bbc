"""The files that users write, and their templates."""
