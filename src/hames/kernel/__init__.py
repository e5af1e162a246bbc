"""The named step and everything that makes it durable. The kernel knows nothing of models or tools."""
