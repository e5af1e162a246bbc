"""Model calls. Every provider is called through one pipeline, which treats it as an unreliable service."""
