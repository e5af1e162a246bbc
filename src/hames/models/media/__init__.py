"""Checks pictures and recordings, and calls transcription, speech and embedding models."""
