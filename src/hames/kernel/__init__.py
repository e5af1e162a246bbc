"""The named step, and all that makes it durable. It knows nothing of models or tools."""
