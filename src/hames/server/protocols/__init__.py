"""The protocols of front ends and of other agents. Each translates the one stream of `parts.py`."""
