"""Hames: a durable runtime for AI agents and LLM workflows."""
