"""Loads a project's files and turns them into checked definitions."""
