"""A seeded simulation of crashes and faults, over the real kernel, programs and store."""
