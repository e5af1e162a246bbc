"""Workflow files: their keys, their graph and their checks."""
