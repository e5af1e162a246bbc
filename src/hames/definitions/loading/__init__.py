"""From a project's files to checked definitions."""
