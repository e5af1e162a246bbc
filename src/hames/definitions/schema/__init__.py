"""JSON Schemas: those that users write, and those of Hames's own files."""
